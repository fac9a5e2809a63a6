"""How one simulated node's requests reach another's gateway, in place of `broker/peers` and the gRPC front end."""

from __future__ import annotations

import asyncio
from functools import cached_property, partial

from skidway.broker.gateway import Gateway, messages, transactions
from skidway.broker.gateway.forwarding.partitions import Batch, OffsetQuery
from skidway.broker.gateway.records.deletion import delete_records
from skidway.broker.node import rpc
from skidway.broker.node.node import Node
from skidway.broker.node.partitions import FetchDeadline
from skidway.broker.node.waiting import start_optional
from skidway.broker.node.writes import settle
from skidway.v1 import broker_pb2 as pb
from tests.simulation.network import Call, Port
from tests.simulation.streams import Stream

_GROUP_REQUESTS = {
    rpc.HEARTBEAT: "heartbeat",
    rpc.COMMIT: "commit",
    rpc.LIST_COMMITS: "list_commits",
    rpc.LIST_GROUPS: "list_groups",
    rpc.DESCRIBE_GROUP: "describe",
    rpc.SEEK_GROUP: "seek",
    rpc.DELETE_GROUP: "delete",
}
_TRANSACTION_REQUESTS = {
    transactions.INIT: "init",
    transactions.COMMIT: "commit",
    transactions.ABORT: "abort",
    transactions.LIST: "list_ids",
    transactions.DESCRIBE: "describe",
    transactions.LIST_OPEN: "list_open",
    transactions.FORCE_ABORT: "force_abort",
}
_QUEUE_REQUESTS = {
    rpc.TAKE: "take",
    rpc.SETTLE: "settle",
    rpc.CREATE_QUEUE: "create",
    rpc.DESCRIBE_QUEUE: "describe",
    rpc.REDRIVE_QUEUE: "redrive",
}


def gateway_of(node: Node) -> Gateway:
    return node.env.network.gateway


class ForwardingPort(Port):
    """Adds the requests that a gateway forwards to a process's `Network`."""

    @cached_property
    def gateway(self) -> Gateway:
        return Gateway(self._process.node)

    async def call(self, address: str, method: rpc.Method, request, deadline: float):
        loop, target = self._process.loop, self._reach(address)
        # As in gRPC, the time that is left travels, and not the deadline itself.
        serve = partial(_answer, method, request, deadline - loop.time())
        call = Call(self._network, loop, "call", self._source, target, serve, request)
        try:
            async with asyncio.timeout_at(deadline):
                answer = await call.reply
        except TimeoutError:
            raise ConnectionError(f"node {target} did not answer in time") from None
        finally:
            if self._process.alive:
                call.abandon()
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def open_stream(self, address: str, method: rpc.Method):
        if method is rpc.REPLICATE:
            return await super().open_stream(address, method)
        network, target = self._network, self._reach(address)
        machine = network.machines[target]
        await asyncio.sleep(0)
        while not (machine.powered and network.connects(self._source, target)):
            await asyncio.sleep(1)
        if machine.listener is None:
            await asyncio.sleep(network.latency())
            raise ConnectionError(f"node {target} refuses connections")
        serve = {rpc.PRODUCE_STREAM: _serve_writes, rpc.FETCH_STREAM: _serve_fetches, rpc.WORK: serve_work}[method]
        return Stream(network, self._process.loop, self._source, target, serve)


async def _answer(method: rpc.Method, request, seconds: float, node: Node):
    gateway, deadline = gateway_of(node), node.env.now() + seconds - min(0.1, seconds / 10)
    if method in _QUEUE_REQUESTS:
        return await getattr(gateway.queues, _QUEUE_REQUESTS[method])(request, deadline)
    if node.transactions.peers.serves(method):
        return await node.transactions.peers.answer(method, request, deadline)
    if method in _TRANSACTION_REQUESTS:
        return await getattr(gateway.transactions, _TRANSACTION_REQUESTS[method])(request, deadline)
    if method is rpc.DELETE_RECORDS:
        return await delete_records(node, request, deadline)
    if method is not rpc.LIST_OFFSETS:
        return await getattr(gateway.groups, _GROUP_REQUESTS[method])(request, deadline)
    await node.admin.joined(deadline)
    queries = [
        OffsetQuery(q.topic, q.partition, q.timestamp_ms if q.HasField("timestamp_ms") else None)
        for q in request.queries
    ]
    found = await gateway.partitions.list_offsets(
        queries, leader_only=request.leader_only, committed=messages.is_committed(request.isolation)
    )
    return pb.ListOffsetsResponse(results=map(messages.offsets_message, found))


async def serve_work(node: Node, requests, write) -> None:
    await gateway_of(node).queues.work(await anext(requests), requests, write, node.env.now() + 2)


async def _serve_writes(node: Node, requests, write) -> None:
    async def answer(request_id: int, writes, deadline: float) -> None:
        await settle(writes, deadline)
        results = [pb.BatchResult(base_offset=w.base_offset, error=messages.error_message(w.fault)) for w in writes]
        await write(pb.ProduceStreamResponse(request_id=request_id, results=results))

    async for request in requests:
        deadline = node.env.now() + request.timeout_ms / 1000
        batches = [Batch(sent.topic, sent.partition, sent.batch) for sent in request.batches]
        acks = messages.acks_from(request.acks)
        writes = await gateway_of(node).partitions.produce(
            batches,
            acks,
            deadline,
            leader_only=request.leader_only,
            claim=messages.claim_from(request),
            ranges=request.mirror_ranges,
        )
        node.tasks.spawn(answer(request.request_id, writes, deadline))


async def _serve_fetches(node: Node, requests, write) -> None:
    """A gateway sends one fetch on a stream, and a second request only to end the wait of the first."""
    request = await anext(requests)
    fetch_deadline = FetchDeadline(node.env.now() + request.max_wait_ms / 1000)
    committed = messages.is_committed(request.isolation)
    positions = [
        messages.position_from(position, request.partition_max_bytes, committed) for position in request.positions
    ]
    interrupted = start_optional(anext(requests))
    interrupted.add_done_callback(lambda _: fetch_deadline.expire())
    try:
        found = await gateway_of(node).partitions.fetch(
            positions, request.min_bytes, request.max_bytes, fetch_deadline, leader_only=request.leader_only
        )
    finally:
        interrupted.cancel()
    response = pb.FetchStreamResponse()
    for fetched in found:
        messages.add_fetched(response, fetched)
    await write(response)
    await asyncio.Event().wait()  # The caller ends the stream.
