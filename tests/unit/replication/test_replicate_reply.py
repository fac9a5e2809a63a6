import pytest

from skidway.broker.replication.replicate_reply import ReplicateReply
from skidway.v1 import replication_pb2 as pb


def reply(*batches):
    updates = [pb.ReplicaUpdate(partition=index, batch_bytes=len(data)) for index, data in enumerate(batches)]
    return ReplicateReply(pb.ReplicateResponse(updates=updates), list(batches))


@pytest.mark.parametrize("batches", [(), (b"",), (b"a" * 127, b"", b"b"), (b"c" * 70_000, b"d" * 3)])
def test_a_reply_is_a_replicate_response_to_protobuf_and_back(batches):
    sent = reply(*batches)
    message = pb.ReplicateResponse.FromString(sent.encode())
    assert message == pb.ReplicateResponse(updates=sent.response.updates, batches=b"".join(batches))
    for data in (sent.encode(), message.SerializeToString()):
        received = ReplicateReply.decode(data)
        assert (received.response.updates, received.batches) == (sent.response.updates, sent.batches)


def test_a_lost_session_survives_the_way():
    assert ReplicateReply.decode(ReplicateReply.session_lost().encode()).response.session_lost


def test_batches_that_do_not_match_their_updates_are_refused():
    for data in (reply(b"abc")._replace(batches=[b"ab"]).encode(), reply(b"abc").encode()[:4]):
        with pytest.raises(ValueError, match="claim"):
            ReplicateReply.decode(data)
