"""ApiVersions: what is served. From version 5 a client can also ask whether it has reached the broker that it meant."""

from __future__ import annotations

from skidway.broker.kafka_api.apis import SASL, SERVED, oldest_advertised
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import FIRST_LEVEL, LATEST_LEVEL
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.api_versions import (
    ApiVersion,
    ApiVersionsRequest,
    ApiVersionsResponse,
    FinalizedFeatureKey,
    SupportedFeatureKey,
)

_FEATURE_LEVEL = "skidway.feature.level"
_TRANSACTION_VERSION = "transaction.version"  # At 2, clients that know KIP-890's protocol use it.


async def handle(session: Session, request: Request[ApiVersionsRequest]) -> ApiVersionsResponse:
    body, broker = request.body, session.operations.this_broker
    if request.version > SERVED[request.key].newest:
        request.version = 0  # The one reply that every client can read tells it what to ask.
        return ApiVersionsResponse(Error.UNSUPPORTED_VERSION, [_range(request.key)])
    if (body.cluster_id is None) != (body.node_id == -1):
        return ApiVersionsResponse(Error.INVALID_REQUEST)
    if body.cluster_id is not None:
        cluster_id = session.operations.lookups.cluster_id(session.caller)
        if body.node_id != broker.config.node_id or cluster_id not in ("", body.cluster_id):
            return ApiVersionsResponse(Error.REBOOTSTRAP_REQUIRED)
    keys = [key for key in SERVED if key not in SASL or session.operations.logins.required]
    level = session.operations.lookups.feature_level(session.caller)
    supported = [SupportedFeatureKey(_FEATURE_LEVEL, FIRST_LEVEL, LATEST_LEVEL)]
    finalized = [FinalizedFeatureKey(_FEATURE_LEVEL, level, level)]
    if level > FIRST_LEVEL:
        supported.append(SupportedFeatureKey(_TRANSACTION_VERSION, 2, 2))
        finalized.append(FinalizedFeatureKey(_TRANSACTION_VERSION, 2, 2))
    return ApiVersionsResponse(
        api_keys=[_range(key) for key in keys],
        supported_features=supported,
        finalized_features_epoch=level,
        finalized_features=finalized,
    )


def _range(key: int) -> ApiVersion:
    return ApiVersion(key, oldest_advertised(key), SERVED[key].newest)
