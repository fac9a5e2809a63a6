"""A transactional producer that sends exactly what it is told to. `version` gives the version of each request."""

from skidway.wire.batch import HEADER_BYTES, TRANSACTIONAL, assemble, read_header
from tests.integration.kafka.wire import batch
from tests.waiting import wait_for

V1 = {
    "InitProducerId": 4,
    "AddPartitionsToTxn": 3,
    "AddOffsetsToTxn": 3,
    "Produce": 9,
    "TxnOffsetCommit": 3,
    "EndTxn": 3,
}
V2 = V1 | {"InitProducerId": 5, "Produce": 12, "TxnOffsetCommit": 5, "EndTxn": 5}


class Transactor:
    """For a cluster of one broker. Each method returns the error code."""

    def __init__(self, wire, name, version):
        self.wire, self.name, self._version = wire, name, version
        self.id = self.epoch = -1
        self._sequence = 0
        wait_for(lambda: not wire.call("FindCoordinator", 2, key=name, key_type=1).error_code, "a coordinator")

    @property
    def identity(self):
        return {"transactional_id": self.name, "producer_id": self.id, "producer_epoch": self.epoch}

    def init(self, timeout_ms=60_000):
        reply = self._call("InitProducerId", **self.identity, transaction_timeout_ms=timeout_ms)
        return self._adopt(reply)

    def add(self, topic, *partitions):
        """A code for each."""
        fields = self.identity | {"topics": [{"name": topic, "partitions": list(partitions or [0])}]}
        old = {f"v3and_below_{name}": value for name, value in fields.items()}
        reply = self._call("AddPartitionsToTxn", **old, transactions=[fields])
        topics = reply.results_by_topic_v3and_below or reply.results_by_transaction[0].topic_results
        return [partition.partition_error_code for partition in topics[0].results_by_partition]

    def add_group(self, group):
        return self._call("AddOffsetsToTxn", **self.identity, group_id=group).error_code

    def write(self, topic, value):
        data = batch(value, producer_id=self.id, producer_epoch=self.epoch, base_sequence=self._sequence)
        records = assemble(read_header(data)._replace(attributes=TRANSACTIONAL), data[HEADER_BYTES:])
        named = self.wire.naming(topic, "name", self._version("Produce") >= 13)
        fields = {"acks": -1, "timeout_ms": 30_000, "topic_data": [named | {"partition_data": [{"records": records}]}]}
        error = (
            self._call("Produce", transactional_id=self.name, **fields).responses[0].partition_responses[0].error_code
        )
        self._sequence += not error
        return error

    def commit_offset(self, group, topic, offset, **member):
        named = self.wire.naming(topic, "name", self._version("TxnOffsetCommit") >= 6)
        topics = [named | {"partitions": [{"committed_offset": offset}]}]
        reply = self._call("TxnOffsetCommit", **self.identity, group_id=group, topics=topics, **member)
        return reply.topics[0].partitions[0].error_code

    def end(self, commit):
        return self._adopt(self._call("EndTxn", **self.identity, committed=commit))

    def _adopt(self, reply):
        if not reply.error_code and reply.producer_id >= 0:
            self.id, self.epoch, self._sequence = reply.producer_id, reply.producer_epoch, 0
        return reply.error_code

    def _call(self, api, **fields):
        return self.wire.call(api, self._version(api), **fields)
