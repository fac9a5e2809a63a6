"""What every handler needs: its caller, its deadline, and a `Fault` turned into a gRPC status with an `ErrorInfo`."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar
from urllib.parse import unquote

import grpc
import structlog
from google.protobuf.message import Message

from skidway.broker.front_end.streams import DEFAULT_TIMEOUT, MAX_TIMEOUT
from skidway.broker.operations import Caller, Operations, Origin
from skidway.wire.errors import Code, Fault
from skidway.wire.status import fault_trailers

Context = grpc.aio.ServicerContext[Any, Any]

_MAX_MESSAGE_CHARACTERS = 1500  # The message travels in the trailers, twice, and clients cap those at 8 KiB.
_Status = grpc.StatusCode
_STATUSES = {
    Code.INTERNAL: _Status.INTERNAL,
    Code.TIMED_OUT: _Status.DEADLINE_EXCEEDED,
    Code.OUTCOME_UNKNOWN: _Status.UNKNOWN,
    Code.LIMIT_EXCEEDED: _Status.RESOURCE_EXHAUSTED,
    Code.STORAGE_FAILED: _Status.RESOURCE_EXHAUSTED,
    Code.UNKNOWN_TOPIC: _Status.NOT_FOUND,
    Code.UNKNOWN_PARTITION: _Status.NOT_FOUND,
    Code.UNKNOWN_GROUP: _Status.NOT_FOUND,
    Code.TOPIC_EXISTS: _Status.ALREADY_EXISTS,
    Code.INSTANCE_IN_USE: _Status.ALREADY_EXISTS,
    Code.OFFSET_OUT_OF_RANGE: _Status.OUT_OF_RANGE,
    Code.LOG_TRUNCATED: _Status.OUT_OF_RANGE,
    Code.LOG_DAMAGED: _Status.DATA_LOSS,
    Code.OUT_OF_ORDER_SEQUENCE: _Status.FAILED_PRECONDITION,
    Code.STALE_PRODUCER_EPOCH: _Status.FAILED_PRECONDITION,
    Code.FENCED_MEMBER: _Status.FAILED_PRECONDITION,
    Code.GROUP_NOT_EMPTY: _Status.FAILED_PRECONDITION,
    Code.GROUP_PROTOCOL_MISMATCH: _Status.FAILED_PRECONDITION,
    Code.UNAUTHENTICATED: _Status.UNAUTHENTICATED,
    Code.PERMISSION_DENIED: _Status.PERMISSION_DENIED,
    Code.UNKNOWN_USER: _Status.NOT_FOUND,
    Code.USER_EXISTS: _Status.ALREADY_EXISTS,
    Code.PRODUCER_FENCED: _Status.FAILED_PRECONDITION,
    Code.TRANSACTION_ABORTED: _Status.ABORTED,
    Code.INVALID_TRANSACTION_STATE: _Status.FAILED_PRECONDITION,
    Code.UNKNOWN_TRANSACTIONAL_ID: _Status.NOT_FOUND,
    Code.UNKNOWN_QUEUE: _Status.NOT_FOUND,
    Code.QUEUE_EXISTS: _Status.ALREADY_EXISTS,
    Code.TOPIC_MIRRORED: _Status.FAILED_PRECONDITION,
    Code.NOT_MIRRORED: _Status.FAILED_PRECONDITION,
    Code.MIRROR_FENCED: _Status.FAILED_PRECONDITION,
    Code.MIRROR_OUT_OF_STEP: _Status.FAILED_PRECONDITION,
}


class Servicer:
    def __init__(self, operations: Operations) -> None:
        self.operations = operations


_Self = TypeVar("_Self", bound=Servicer)
_Request = TypeVar("_Request")
_Response = TypeVar("_Response")

log = structlog.get_logger()


def handler(
    method: Callable[[_Self, _Request, Context], Coroutine[Any, Any, _Response]],
) -> Callable[[_Self, _Request, Context], Coroutine[Any, Any, _Response]]:
    """Decorates a unary handler, or a streaming one that uses `context.write`."""

    @functools.wraps(method)
    async def guarded(self: _Self, request: _Request, context: Context) -> _Response:
        began: float = time.monotonic()
        failure: Fault | None = None
        try:
            return await method(self, request, context)
        except Fault as fault:
            failure = fault
            await abort(context, fault)
        except grpc.aio.BaseError:
            raise  # The call is over: the client left, or the server is stopping.
        except Exception as error:
            log.exception("call failed", call=method.__name__)
            failure = Fault(Code.INTERNAL, f"the broker failed with {type(error).__name__}: see its log")
            await abort(context, failure)
        finally:
            if isinstance(request, Message):  # A stream's length says nothing; its requests are timed by the node.
                self.operations.this_broker.count_request(method.__name__, time.monotonic() - began, failure)

    return guarded


async def abort(context: Context, fault: Fault) -> NoReturn:
    status = _STATUSES.get(fault.code, _Status.UNAVAILABLE if fault.code.retriable else _Status.INVALID_ARGUMENT)
    message = fault.message.encode()[:_MAX_MESSAGE_CHARACTERS].decode(errors="ignore")
    await context.abort(status, message, fault_trailers(fault, message, status.value[0]))


def caller_of(context: Context) -> Caller:
    """Under `--auth`, `AuthenticationInterceptor` has put one on the context."""
    return getattr(context, "caller", None) or Caller(origin=origin_of(context))


def origin_of(context: Context) -> Origin:
    address = unquote(context.peer()).partition(":")[2]  # gRPC writes ipv4:HOST:PORT or ipv6:%5BHOST%5D:PORT.
    return Origin("grpc", address.rpartition(":")[0].strip("[]"))


def deadline_of(context: Context, timeout_ms: int = 0) -> float:
    """When to give up: a little before the client does, so that it hears why."""
    if timeout_ms < 0:
        raise Fault(Code.INVALID_ARGUMENT, f"the timeout is {timeout_ms} ms: it cannot be negative")
    # gRPC works this out by the wall clock, so 0 may mean that the clock has jumped. It ends a late call by itself.
    remaining: float | None = context.time_remaining() or None
    timeout = timeout_ms / 1000 or (DEFAULT_TIMEOUT if remaining is None else MAX_TIMEOUT)
    if remaining is not None:
        timeout = min(timeout, remaining - min(0.1, remaining / 10))
    return asyncio.get_running_loop().time() + min(timeout, MAX_TIMEOUT)
