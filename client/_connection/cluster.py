"""A client's view of its cluster: the newest metadata seen, and how to reach each broker. Lives on the I/O thread.

Metadata never goes back in time, and work is sent only on a link where a broker of this same cluster has answered.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from google.protobuf.message import Message

from skidway.client._connection.backoff import HEDGE_DELAY, RETRY_PAUSE, Backoff
from skidway.client._connection.link import Link, Lost, Reply, Untrusted
from skidway.client._connection.native import monotonic
from skidway.client._connection.tasks import spawn
from skidway.client._credentials import Credentials, speaks_tls
from skidway.client._errors import AuthenticationError, ClosedError, SkidwayError, UnavailableError, from_fault
from skidway.v1 import broker_pb2 as pb
from skidway.v1.admin_pb2 import DescribeTopicResponse
from skidway.wire.errors import Code, Fault
from skidway.wire.waiting import Signal

# How many times the usual hedge delay a broker may ignore a question before a call that it holds is taken elsewhere.
_SILENCE = 4
_ASK_TIMEOUT = 5.0
_REFRESH_INTERVAL = 3.0
_LONGEST_BACKOFF = 2.0
# Long enough for a broker that was started a moment ago to open its port.
_FIRST_CONTACT = 2.0


class Route(NamedTuple):
    """Where to send a leader's work. Unless `direct`, the broker there has to forward it."""

    link: Link
    direct: bool


@dataclass(slots=True)
class _Endpoint:
    """What is known of one address."""

    link: Link | None = None
    asked_at: float = 0.0
    # When each unanswered question was sent, oldest first.
    asking: list[float] = field(default_factory=list)
    failures: int = 0
    fault: Fault | None = None

    def slow(self, now: float, hedge_delay: float) -> bool:
        return bool(self.asking) and now - self.asking[0] >= hedge_delay

    def due(self, now: float, pause: float) -> bool:
        delay = max(pause, min(_LONGEST_BACKOFF, RETRY_PAUSE * 2 ** min(self.failures, 10)))
        return not self.asking and now - self.asked_at >= delay


def _may_be_cut_off(answer: Message) -> bool:
    """Whether the broker could not find where some partition ends, which another broker may be able to."""
    if isinstance(answer, pb.ListOffsetsResponse):
        offsets = answer.results
    elif isinstance(answer, DescribeTopicResponse):
        offsets = answer.offsets
    else:
        return False
    return any(int(each.error.code) in (Code.UNAVAILABLE, Code.OFFSET_NOT_AVAILABLE) for each in offsets)


class Cluster:
    def __init__(
        self, bootstrap: Sequence[str], credentials: Credentials | None, on_change: Callable[[], None] = lambda: None
    ) -> None:
        self.topics: dict[str, pb.TopicMetadata] = {}
        self._bootstrap = tuple(bootstrap)
        self._credentials = credentials
        self._on_change = on_change
        self._endpoints = {address: _Endpoint() for address in bootstrap}
        self._addresses: dict[int, str] = {}
        self._cluster_id = ""
        self.version = -1
        self._backoff = Backoff()
        self._ever_answered = False
        self._closed = False
        self._stale = False
        self._went_stale = Signal()
        self._refresher: asyncio.Task[None] | None = None

    async def close(self) -> None:
        self._closed = True
        if self._refresher is not None:
            self._refresher.cancel()
        for endpoint in list(self._endpoints.values()):
            if endpoint.link is not None:
                await endpoint.link.close()

    # Metadata

    async def describe(self, names: Sequence[str], timeout: float) -> list[pb.TopicMetadata]:
        """Asks for topics, creating them if the broker does that, and keeps them up to date from now on."""
        started = monotonic()
        while True:
            _, reply = await self._consult(pb.MetadataRequest(topics=names, auto_create=True), started, timeout)
            faults = [Fault.from_proto(topic.error) for topic in reply.topics if topic.HasField("error")]
            if not faults:
                self.keep_fresh()
                return list(reply.topics)
            fault = min(faults, key=lambda fault: fault.code.retriable)
            if not fault.code.retriable or monotonic() - started >= timeout:
                raise from_fault(fault)
            await asyncio.sleep(RETRY_PAUSE)

    async def watch(self, names: Sequence[str], timeout: float) -> None:
        """As `describe`, but creates no topic and passes over those that are not there."""
        await self._consult(pb.MetadataRequest(topics=names), monotonic(), timeout)
        self.keep_fresh()

    def keep_fresh(self) -> None:
        if self._refresher is None and not self._closed:
            self._refresher = spawn(self._refresh_forever())

    def refresh_soon(self) -> None:
        self._stale = True
        self._went_stale.notify()

    def leader(self, topic: str, partition: int) -> tuple[int | None, int]:
        """The leader's node id, if there is one, and the leader epoch."""
        metadata = self.topics.get(topic)
        if metadata is None or partition >= len(metadata.partitions):
            return None, -1
        found = metadata.partitions[partition]
        return found.leader if found.HasField("leader") else None, found.leader_epoch

    async def _refresh_forever(self) -> None:
        while True:
            if not self._stale:
                await self._went_stale.wait_for(_REFRESH_INTERVAL)
            self._stale = False
            request = pb.MetadataRequest(topics=list(self.topics))
            answer = await self._ask_around(request, monotonic() + _ASK_TIMEOUT)
            await asyncio.sleep(self._backoff.pause if answer else self._backoff.hedge_delay)

    def _absorb(self, reply: pb.MetadataResponse) -> None:
        self.version = reply.version
        self._addresses = {broker.node_id: broker.address for broker in reply.brokers}
        wanted = {*self._bootstrap, *self._addresses.values()} - {""}
        for address in self._endpoints.keys() - wanted:
            if (link := self._endpoints.pop(address).link) is not None:
                link.retire()
        for address in sorted(wanted - self._endpoints.keys()):
            self._endpoints[address] = _Endpoint()
        for topic in reply.topics:
            gone = int(topic.error.code) == Code.UNKNOWN_TOPIC and topic.name in self.topics
            if gone or not topic.HasField("error"):
                self.topics[topic.name] = topic

    # Finding a broker

    def route(self, node_id: int) -> Route | None:
        """The way to a broker, or None for the moment; `on_change` is called when that may be different."""
        now = monotonic()
        address = self._addresses.get(node_id, "")
        if (endpoint := self._endpoints.get(address)) is not None:
            link = endpoint.link
            if link is not None and link.trusted:
                if link.node_id == node_id:
                    return Route(link, True)
                if now - endpoint.asked_at >= _REFRESH_INTERVAL:
                    self.check(link)
            else:
                if endpoint.due(now, RETRY_PAUSE):
                    self._start_asking(address, pb.MetadataRequest())
                if not endpoint.failures and not endpoint.slow(now, self._backoff.hedge_delay):
                    return None
        prompt = (e for e in self._endpoints.values() if not e.slow(now, self._backoff.hedge_delay))
        links = [e.link for e in prompt if e.link is not None and e.link.trusted]
        if not links:
            self.refresh_soon()
            return None
        return Route(min(links, key=lambda link: link.node_id != node_id), False)

    def check(self, link: Link) -> None:
        """Asks who is at the other end of a link that is slow or gave a surprising answer."""
        endpoint = self._endpoints.get(link.address)
        if endpoint is not None and endpoint.link is link and endpoint.due(monotonic(), self._backoff.pause):
            self._start_asking(link.address, pb.MetadataRequest())

    def report(self, link: Link, fault: Fault) -> None:
        """Takes note that a link failed."""
        link.retire()
        endpoint = self._endpoints.get(link.address)
        if endpoint is not None and endpoint.link is link:
            endpoint.link = None
            endpoint.failures += 1
            endpoint.fault = fault
        self.refresh_soon()

    def trouble(self) -> str:
        """What went wrong at each address that is not working; empty if all are."""
        now = monotonic()
        return "; ".join(
            f"{address}: no answer" if endpoint.fault is None else endpoint.fault.message
            for address, endpoint in self._endpoints.items()
            if endpoint.fault is not None or endpoint.slow(now, self._backoff.hedge_delay)
        )

    def refusal(self) -> Fault | None:
        """Why the brokers turn this client's credentials down, if one has and none takes them."""
        endpoints = self._endpoints.values()
        if any(endpoint.link is not None and endpoint.link.trusted for endpoint in endpoints):
            return None
        return next((e.fault for e in endpoints if e.fault is not None and e.fault.code is Code.UNAUTHENTICATED), None)

    async def _require_trust(self) -> None:
        """Raises if it is security that keeps the brokers from answering, since waiting would not help."""
        if (refusal := self.refusal()) is not None:
            raise from_fault(refusal, f"Cannot log in: {refusal}.")
        if self._ever_answered or any(endpoint.asking for endpoint in self._endpoints.values()):
            return
        for address, endpoint in list(self._endpoints.items()):
            if isinstance(endpoint.fault, Untrusted):
                raise AuthenticationError(f"Cannot connect to {endpoint.fault}.")
            dropped = str(endpoint.fault).endswith(("connection closed", "connection reset"))
            if self._credentials is None and dropped and await speaks_tls(address):
                raise AuthenticationError(
                    f"Cannot connect to {address}: it uses TLS, so give this client its CA "
                    "(Security(ca_file=...), or --ca-file or SKIDWAY_CA_FILE for a command)."
                )

    def _start_asking(self, address: str, request: pb.MetadataRequest) -> asyncio.Task[_Answer | None]:
        endpoint = self._endpoints[address]
        endpoint.asked_at = monotonic()
        endpoint.asking.append(endpoint.asked_at)
        return spawn(self._ask(address, endpoint, endpoint.asked_at, request))

    async def _ask(self, address: str, endpoint: _Endpoint, at: float, request: pb.MetadataRequest) -> _Answer | None:
        """Returns None if the broker failed, or knows less than we do."""
        try:
            if self._closed or self._endpoints.get(address) is not endpoint:
                return None
            link = endpoint.link
            if link is None or link.retired or (link.node_id is not None and not link.connected):
                if link is not None:
                    link.retire()
                link = endpoint.link = Link(address, self._credentials)
            try:
                reply = await link.call(request, pb.MetadataResponse, _ASK_TIMEOUT)
                self._require_our_cluster(address, reply)
            except Fault as fault:
                answered = fault.code.retriable and not isinstance(fault, Lost)
                self._ever_answered |= answered
                self.report(link, Fault(fault.code, f"{address}: {fault}") if answered else fault)
                return None
            self._ever_answered = True
            link.node_id, link.answered_at = reply.node_id, monotonic()
            if reply.HasField("direct_port") and not link.retired:
                link.direct_port = reply.direct_port
            endpoint.failures, endpoint.fault = 0, None
            self._backoff.answered_in(link.answered_at - at)
            if reply.version < self.version:
                return None
            self._absorb(reply)
            return link, reply
        finally:
            endpoint.asking.remove(at)
            self._on_change()

    def _require_our_cluster(self, address: str, reply: pb.MetadataResponse) -> None:
        if not reply.cluster_id:
            raise Fault(Code.UNAVAILABLE, "it has not joined a cluster yet")
        self._cluster_id = self._cluster_id or reply.cluster_id
        if reply.cluster_id != self._cluster_id:
            # Its offsets and producer ids mean something else, so carrying on there could skip or drop records.
            raise Fault(
                Code.INVALID_ARGUMENT,
                f"{address}: it belongs to cluster {reply.cluster_id}, but this client began with {self._cluster_id} "
                "(if the cluster was replaced, make a new client)",
            )

    async def _ask_around(self, request: pb.MetadataRequest, deadline: float) -> _Answer | None:
        """Asks one broker after another, without waiting long for any, and returns the first good answer."""
        now = monotonic()

        def preference(address: str) -> tuple[bool, bool, float]:
            # Taking turns keeps a broker that is cut off from its cluster from hiding news for ever.
            endpoint = self._endpoints[address]
            failing = endpoint.failures > 0 and now - endpoint.asked_at < _LONGEST_BACKOFF
            return endpoint.slow(now, self._backoff.hedge_delay), failing, endpoint.asked_at if self.topics else 0.0

        untried = sorted(self._endpoints, key=preference)
        pending: set[asyncio.Task[_Answer | None]] = set()
        while (untried or pending) and (left := deadline - monotonic()) > 0:
            if untried and (address := untried.pop(0)) in self._endpoints:
                pending.add(self._start_asking(address, request))
            if pending:
                done, pending = await asyncio.wait(
                    pending, timeout=min(left, self._backoff.hedge_delay), return_when="FIRST_COMPLETED"
                )
                for task in done:
                    if (answer := task.result()) is not None:
                        return answer
                if not done and not untried and monotonic() - now >= 1 and self._someone_is_free():
                    break  # Those that refused at first may be back before a frozen one wakes.
        return None

    def _someone_is_free(self) -> bool:
        return any(not endpoint.asking for endpoint in self._endpoints.values())

    async def _consult(self, request: pb.MetadataRequest, started: float, timeout: float) -> _Answer:
        while (answer := await self._ask_around(request, started + timeout)) is None:
            self._require_open()
            await self._require_trust()
            waited = monotonic() - started
            hopeless = not self._ever_answered and not any(
                endpoint.asking or endpoint.fault is None or endpoint.fault.code is Code.TIMED_OUT
                for endpoint in self._endpoints.values()
            )
            if waited >= timeout or (hopeless and waited >= _FIRST_CONTACT):
                trouble = self.trouble() or ", ".join(self._endpoints)
                advice = "Check that the brokers are running and can be reached."
                if not self._ever_answered:
                    advice = "Check the address, or start a broker with `skidway dev`."
                raise UnavailableError(f"No broker answered in {waited:.1f} s ({trouble}). {advice}")
            await asyncio.sleep(min(HEDGE_DELAY, RETRY_PAUSE + waited / 10))
        return answer

    def _require_open(self) -> None:
        if self._closed:
            raise ClosedError("The client was closed while a call was waiting.")

    # Calls that any broker answers

    async def call(
        self,
        request: Message,
        reply: type[Reply],
        timeout: float,
        *,
        writes: bool = False,
        wait: float = 0.0,
        node: int | None = None,
    ) -> Reply:
        """Makes a call that is safe to repeat, on whichever broker works, until it has an outcome or time is up.

        `wait` is how long the broker is expected to hold the call. The first try goes to `node`, if it is connected.
        """
        started = monotonic()
        unknown = False
        doubted: set[str] = set()
        link = (None if node is None else self._prompt_link_to(node)) or self._recent_link()
        while True:
            try:
                link = link or (await self._consult(pb.MetadataRequest(), started, timeout))[0]
            except SkidwayError as error:
                error.outcome_unknown = unknown
                raise
            try:
                answer = await self._call_watching(link, request, reply, started + timeout - monotonic(), wait)
            except Fault as caught:
                fault = caught
            else:
                has_time = monotonic() - started < timeout / 2
                if not _may_be_cut_off(answer) or link.address in doubted or not has_time:
                    return answer
                doubted.add(link.address)
                self._demote(link)
                link = None
                continue
            self._require_open()
            unknown |= writes and fault.outcome_unknown
            if isinstance(fault, Lost):
                self.report(link, fault)
            if not fault.code.retriable:
                raise from_fault(fault, outcome_unknown=unknown)
            waited = monotonic() - started
            pause = min(HEDGE_DELAY, RETRY_PAUSE + waited / 10)
            if waited + 2 * pause >= timeout:
                cause = fault.message if isinstance(fault, Lost) else f"{link.address}: {fault}"
                outcome = " It may still take effect." if unknown else ""
                message = f"Gave up after {timeout:g} s ({cause.rstrip('.')}).{outcome}"
                raise from_fault(fault, message, outcome_unknown=unknown)
            self._demote(link)
            await asyncio.sleep(pause)
            link = None

    def _prompt_link_to(self, node: int) -> Link | None:
        route = self.route(node)
        if route is None or not route.direct:
            return None
        return None if self._endpoints[route.link.address].slow(monotonic(), self._backoff.hedge_delay) else route.link

    def _recent_link(self) -> Link | None:
        now = monotonic()
        for endpoint in self._endpoints.values():
            link = endpoint.link
            if (
                link is not None
                and link.trusted
                and not endpoint.slow(now, self._backoff.hedge_delay)
                and now - link.answered_at < _ASK_TIMEOUT
            ):
                return link
        return None

    def _demote(self, link: Link) -> None:
        """Moves an address to the back, so that the next try goes to another broker."""
        if link.address in self._endpoints:
            self._endpoints[link.address] = self._endpoints.pop(link.address)

    async def _call_watching(
        self, link: Link, request: Message, reply: type[Reply], timeout: float, wait: float
    ) -> Reply:
        """Gives the call all the time there is, unless its broker falls silent while another answers."""
        call = spawn(link.call(request, reply, max(timeout, 0.001)))
        try:
            while not (await asyncio.wait([call], timeout=wait + 2 * self._backoff.hedge_delay))[0]:
                wait = 0.0
                endpoint = self._endpoints.get(link.address)
                if (
                    endpoint is None
                    or endpoint.link is not link
                    or endpoint.slow(monotonic(), _SILENCE * self._backoff.hedge_delay)
                ):
                    other = self._recent_link()
                    if other is not None and other is not link:
                        raise Lost(link.address, "no answer", silent=True)
                    if self._someone_is_free():
                        spawn(self._ask_around(pb.MetadataRequest(), monotonic() + 2 * self._backoff.hedge_delay))
                self.check(link)
            answer = call.result()
            link.answered_at = monotonic()
            return answer
        finally:
            if not call.cancel() and not call.cancelled():
                call.exception()  # Marks it as seen.


_Answer = tuple[Link, pb.MetadataResponse]
