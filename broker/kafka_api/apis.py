"""Which requests are served, and in which versions: those with a module in `handlers`, in all that the codec knows.

Clients read features off the advertised ranges. librdkafka compresses only if it sees Produce 0 and FindCoordinator 0,
and uses record batches only if it sees Produce 3 and Fetch 4, so no range may lose its low end.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import Any, NamedTuple

from skidway.broker.kafka_api import handlers, unserved
from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.session import DelayedReply, Session
from skidway.wire.kafka.frames import API_VERSIONS, Request
from skidway.wire.kafka.messages import APIS
from skidway.wire.kafka.schema import Struct

PRODUCE, FETCH = 0, 1
_SHARE = (76, 78, 79)
MAX_PRODUCE_BYTES = 100 * 1024 * 1024
MAX_REQUEST_BYTES = 16 * 1024 * 1024
MAX_LOGIN_BYTES = 16 * 1024

SASL = (17, 36)
BEFORE_LOGIN = (API_VERSIONS, *SASL)
"""The rest need a login under --auth."""

_MODULES = {module.name for module in pkgutil.iter_modules(handlers.__path__)}
SERVED = {key: api for key, api in APIS.items() if api.module in _MODULES}


class Handler(NamedTuple):
    request_type: type[Struct]
    handle: Callable[[Session, Request[Any]], Awaitable[Struct | DelayedReply | None]]


def load(key: int) -> Handler:
    """It reads files, so it is for a thread."""
    api = APIS[key]
    module = import_module(f"{handlers.__name__}.{api.module}") if key in SERVED else unserved
    return Handler(api.request_type(), module.handle)


def oldest_advertised(key: int) -> int:
    """A Fetch before version 4 expects an older record format, and gets only a refusal. So does a share preview."""
    return 4 if key == FETCH else int(key in _SHARE)


def max_request_bytes(key: int, version: int, *, auth: bool = False, unauthenticated: bool = False) -> int:
    """Raises `Hangup` for a request that the codec lacks: its reply has a layout of its own, so none can be sent."""
    api = APIS.get(key)
    if key in SASL and not auth:
        raise Hangup("it speaks SASL, and this port has no authentication: set security.protocol=PLAINTEXT or SSL")
    if api is None:
        raise Hangup(f"it sent a request with API key {key}, which Skidway does not serve")
    if version < 0 or (version > api.newest and key != API_VERSIONS):
        raise Hangup(f"it sent version {version} of {api.name}, and Skidway knows 0 to {api.newest}")
    if unauthenticated:
        return MAX_LOGIN_BYTES
    return MAX_PRODUCE_BYTES if key == PRODUCE else MAX_REQUEST_BYTES
