import pytest

from skidway.broker.replication.shipment import Shipment
from skidway.v1 import replication_pb2 as pb


def shipment(*batches):
    updates = [pb.ReplicaUpdate(partition=index, batch_bytes=len(data)) for index, data in enumerate(batches)]
    return Shipment(pb.ReplicateResponse(updates=updates), list(batches))


@pytest.mark.parametrize("batches", [(), (b"",), (b"a" * 127, b"", b"b"), (b"c" * 70_000, b"d" * 3)])
def test_a_shipment_is_a_replicate_response_to_protobuf_and_back(batches):
    sent = shipment(*batches)
    message = pb.ReplicateResponse.FromString(sent.encode())
    assert message == pb.ReplicateResponse(updates=sent.news.updates, batches=b"".join(batches))
    for data in (sent.encode(), message.SerializeToString()):
        received = Shipment.decode(data)
        assert (received.news.updates, received.batches) == (sent.news.updates, sent.batches)


def test_a_lost_session_survives_the_way():
    assert Shipment.decode(Shipment.session_lost().encode()).news.session_lost


def test_batches_that_do_not_match_their_updates_are_refused():
    for data in (shipment(b"abc")._replace(batches=[b"ab"]).encode(), shipment(b"abc").encode()[:4]):
        with pytest.raises(ValueError, match="claim"):
            Shipment.decode(data)
