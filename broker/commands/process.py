"""A node in a real process: its port, its directory, its threads and its signals."""

from __future__ import annotations

import asyncio
import gc
import os
import random
import resource
import signal
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

import structlog

from skidway.broker.commands.allocator import tune_allocator
from skidway.broker.commands.directory import RAFT_DIRECTORY, check_formats, locked
from skidway.broker.commands.logs import configure_logging
from skidway.broker.commands.ports import check_port
from skidway.broker.commands.settings import Settings
from skidway.broker.commands.watchdog import watchdog
from skidway.broker.config import NodeError
from skidway.broker.direct_api.server import DirectServer
from skidway.broker.gateway import Gateway
from skidway.broker.grpc_api.server import GrpcServer
from skidway.broker.kafka_api.server import KafkaServer
from skidway.broker.node.environment import Environment
from skidway.broker.node.node import Node
from skidway.broker.operations import Operations
from skidway.broker.peers.network import GrpcNetwork
from skidway.broker.security.guard import Guard
from skidway.broker.security.keyring import Keyring
from skidway.broker.storage.disk import RealDisk
from skidway.broker.storage.files import NewerFormat
from skidway.broker.version import IS_COMPILED, VERSION
from skidway.coordinator.metadata.changes import NewerMetadata
from skidway.coordinator.raft.api import RaftStoreError
from skidway.coordinator.raft.thread import start_raft
from skidway.wire.errors import Fault

_WORKER_THREADS = 16
_LAST_TASKS_SECONDS = 2.0
_WANTED_FILES = (65_536, 10_240)  # Enough for every limit on connections; or else the most that macOS grants.
_T = TypeVar("_T")

log = structlog.get_logger()


def run_broker(settings: Settings, on_start: Callable[[Node], None] | None = None) -> None:
    """Serve until SIGTERM or SIGINT. Raises `NodeError` for what an operator can put right."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Or gRPC logs every failed handshake, and not as JSON.
    configure_logging(settings.log_level, settings.node.node_id)
    _allow_more_files()
    tune_allocator()
    keyring = Keyring(settings.security)
    check_port(settings.listen, "--listen")
    if settings.http_listen is not None:
        check_port(settings.http_listen, "--http-listen")
    if settings.kafka_listen is not None:
        check_port(settings.kafka_listen, "--kafka-listen")
    if settings.direct_listen is not None:
        check_port(settings.direct_listen, "--direct-listen")
    try:
        settings.data_dir.mkdir(parents=True, exist_ok=True)
        with locked(settings.data_dir):
            # What has been imported lives for good; the collector need not walk it again and again.
            gc.freeze()
            asyncio.run(_serve(settings, keyring, on_start))
    except (RaftStoreError, NewerFormat, NewerMetadata, Fault) as error:
        raise NodeError(str(error)) from None
    except OSError as error:
        raise NodeError(
            f"cannot use the data directory {str(settings.data_dir)!r}: {error.strerror or error}. "
            "Put that right, or choose another --data-dir"
        ) from None


def _allow_more_files() -> None:
    """The usual soft limit, 1,024, would leave room for few clients."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED_FILES:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft != resource.RLIM_INFINITY and soft < allowed:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
                return


async def _serve(settings: Settings, keyring: Keyring, on_start: Callable[[Node], None] | None) -> None:
    loop, config = asyncio.get_running_loop(), settings.node
    loop.set_default_executor(ThreadPoolExecutor(_WORKER_THREADS, thread_name_prefix="skidway"))
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)

    def offload(work: Callable[[], _T]) -> Awaitable[_T]:
        return loop.run_in_executor(None, work)

    network = GrpcNetwork(keyring)
    env = Environment(
        now=loop.time,
        wall_ms=lambda: time.time_ns() // 1_000_000,
        rng=random.SystemRandom(),
        disk=RealDisk(settings.data_dir),
        offload=offload,
        network=network,
        start_raft=partial(start_raft, config.node_id, sorted(config.voters), settings.data_dir / RAFT_DIRECTORY),
    )
    node = Node(config, env)
    operations = Operations(node, Gateway(node), Guard(node, keyring))
    node.tasks.spawn(keyring.run())
    server = GrpcServer(operations)
    kafka = KafkaServer(operations)
    direct = DirectServer(operations)
    console = None
    try:
        if settings.direct_listen is not None:
            await direct.start(settings.direct_listen, settings.direct_advertise or settings.direct_listen)
        # The port opens first, so that a node that takes long to recover is seen to be alive.
        await server.start(settings.listen)
        if settings.http_listen is not None:
            from skidway.broker.console.server import ConsoleServer  # Not imported by those who do without it.

            console = ConsoleServer(operations)
            await console.start(settings.http_listen)
        log.info(
            "starting",
            version=VERSION,
            compiled=IS_COMPILED,
            listen=str(settings.listen),
            advertise=config.advertise,
            data_dir=str(settings.data_dir),
        )
        await offload(partial(check_formats, settings.data_dir))
        await node.start()
        if settings.kafka_listen is not None:
            await kafka.start(settings.kafka_listen)
        if on_start is not None:
            on_start(node)
        node.failure.add_done_callback(lambda _: stop.set())
        with watchdog(node.disk):
            await stop.wait()
        log.info("stopping")
        await node.leave()
    finally:
        if console is not None:
            await console.stop()
        await kafka.stop()
        await asyncio.gather(direct.stop(), server.stop())
        await node.close()
        await network.close()
        # gRPC's tasks for the calls that it has just ended outlive `stop`, and print a traceback if they are cancelled.
        if unfinished := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(unfinished, timeout=_LAST_TASKS_SECONDS)
    if node.failure.done():
        raise node.failure.result()
    log.info("stopped")
