"""Runs a voter on a thread of its own, so that its syncs and the node's event loop never wait for each other."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

from skidway.coordinator.raft.api import Raft, RaftListener, StateMachine, StoreHealth
from skidway.coordinator.raft.member import RaftMember
from skidway.coordinator.raft.sqlite_store import SqliteStore

_TICK = 0.1
#: Voters take turns to stand at shorter intervals than a tick.
_LEADERLESS_TICK = 0.02


def start_raft(
    node_id: int,
    voters: Sequence[int],
    directory: Path,
    machine: StateMachine,
    listener: RaftListener,
    *,
    may_found: bool,
) -> Raft:
    """Returns once the store is read and its snapshot restored. Raises RaftStoreError if the store cannot be used."""

    def open_member() -> RaftMember:
        store = SqliteStore(directory)
        try:
            return RaftMember(
                node_id,
                voters,
                store,
                machine,
                listener,
                may_found=may_found,
                clock=time.monotonic,
                rng=random.Random(),
            )
        except BaseException:
            store.close()
            raise

    return _RaftThread(f"raft-{node_id}", open_member)


class _RaftThread:
    def __init__(self, name: str, open_member: Callable[[], RaftMember]) -> None:
        self._wake = threading.Event()
        self._closing = False
        opened: Future[RaftMember] = Future()
        self._thread = threading.Thread(target=self._run, args=(open_member, opened), name=name, daemon=True)
        self._thread.start()
        try:
            self._member = opened.result()
        except BaseException:
            self.close()
            raise

    def receive(self, sender: int, message: bytes) -> None:
        self._member.receive(sender, message)
        self._wake.set()

    def propose(self, payload: bytes) -> None:
        self._member.propose(payload)
        self._wake.set()

    def peer_refused(self, node_id: int) -> None:
        self._member.peer_refused(node_id)
        self._wake.set()

    def step_down(self) -> None:
        self._member.step_down()
        self._wake.set()

    def store_health(self) -> StoreHealth:
        return self._member.store_health()

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, open_member: Callable[[], RaftMember], opened: Future[RaftMember]) -> None:
        try:
            member = open_member()
        except BaseException as error:
            opened.set_exception(error)
            return
        opened.set_result(member)
        try:
            while not member.stopped:
                # Cleared first, so that input which arrives during the tick causes another.
                self._wake.clear()
                closing = self._closing
                member.tick()
                if closing:
                    return
                status = member.status
                self._wake.wait(_TICK if status is not None and status.leader is not None else _LEADERLESS_TICK)
        finally:
            member.close()
