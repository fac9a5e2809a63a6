"""A transactional producer made of generated stubs alone, talking to one broker."""

import itertools

from skidway.v1 import broker_pb2, group_pb2, transaction_pb2_grpc
from skidway.v1 import transaction_pb2 as pb
from tests.integration.groups import stubs

PATIENCE = stubs.PATIENCE
UNCOMMITTED = {"isolation": broker_pb2.ISOLATION_UNCOMMITTED}


class Stubs(stubs.Stubs):
    def __init__(self, address):
        super().__init__(address)
        self.transactions = transaction_pb2_grpc.TransactionServiceStub(self.channel)

    def values(self, topic, partition=0, **fields):
        found, offset = [], 0
        while True:
            reply = self.broker.Fetch(
                broker_pb2.FetchRequest(topic=topic, partition=partition, offset=offset, **fields)
            )
            found += [record.value for record in reply.records]
            if (offset := reply.next_offset) >= reply.high_watermark:
                return found

    def offsets(self, topic, timestamp_ms=None, **fields):
        request = broker_pb2.ListOffsetsRequest(queries=[{"topic": topic, "timestamp_ms": timestamp_ms}], **fields)
        return self.broker.ListOffsets(request).results[0]

    def describe_id(self, name):
        return self.transactions.DescribeTransaction(pb.DescribeTransactionRequest(transactional_id=name))

    def open_in(self, topic=""):
        return self.transactions.ListOpenTransactions(pb.ListOpenTransactionsRequest(topic=topic)).transactions


class Producer:
    def __init__(self, api, name, **fields):
        self.api = api
        request = pb.InitTransactionsRequest(transactional_id=name, **fields)
        self.transaction = api.transactions.InitTransactions(request, timeout=PATIENCE).transaction
        self._sequences = itertools.count(1)

    def write(self, topic, *values, partition=0, key=None, timestamp_ms=None, **fields):
        records = [{"value": v, "partition": partition, "key": key, "timestamp_ms": timestamp_ms} for v in values]
        fields = {"transaction": self.transaction, "sequence": next(self._sequences)} | fields
        request = broker_pb2.ProduceRequest(topic=topic, records=records, **fields)
        return [result.offset for result in self.api.broker.Produce(request, timeout=PATIENCE).results]

    def commit(self, *commits):
        request = pb.CommitTransactionRequest(transaction=self.transaction, commits=commits)
        self.transaction = self.api.transactions.CommitTransaction(request, timeout=PATIENCE).next

    def abort(self):
        request = pb.AbortTransactionRequest(transaction=self.transaction)
        self.transaction = self.api.transactions.AbortTransaction(request, timeout=PATIENCE).next


def offsets(group, topic, offset, **fields):
    return group_pb2.CommitRequest(group=group, offsets=[{"topic": topic, "offset": offset}], **fields)
