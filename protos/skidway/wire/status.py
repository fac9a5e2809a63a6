"""A `Fault` in the trailers of a gRPC call: a `google.rpc.Status` whose `ErrorInfo` names the code."""

from __future__ import annotations

from collections.abc import Iterable

from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from skidway.wire.errors import ERROR_DOMAIN, Code, Fault

_DETAILS_KEY = "grpc-status-details-bin"
_OUTCOME_UNKNOWN = "outcome_unknown"


def fault_trailers(fault: Fault, message: str, grpc_status: int) -> tuple[tuple[str, bytes]]:
    """`message` is the fault's, cut to fit."""
    metadata = {_OUTCOME_UNKNOWN: "true"} if fault.outcome_unknown else {}
    status = status_pb2.Status(code=grpc_status, message=message)
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(domain=ERROR_DOMAIN, reason=fault.code.name, metadata=metadata)
    )
    return ((_DETAILS_KEY, status.SerializeToString()),)


def fault_in(trailers: Iterable[tuple[str, str | bytes]] | None) -> Fault | None:
    """The fault that a broker answered with; None if the call failed without its answer."""
    for key, value in trailers or ():
        if key == _DETAILS_KEY and isinstance(value, bytes):
            try:
                status, info = status_pb2.Status.FromString(value), error_details_pb2.ErrorInfo()
                if any(detail.Unpack(info) and info.domain == ERROR_DOMAIN for detail in status.details):
                    code = Code.__members__.get(info.reason, Code.INTERNAL)
                    return Fault(code, status.message, outcome_unknown=_OUTCOME_UNKNOWN in info.metadata)
            except DecodeError:
                return None
    return None
