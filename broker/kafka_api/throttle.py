"""The only settings of a broker that can be altered: the rates with which Kafka's tools throttle reassignments.

Both rates, on whichever broker they are set, stand for the cluster's one standing throttle.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from skidway.broker.kafka_api.errors import Error, Refusal
from skidway.broker.kafka_api.session import Session

RATES = ("follower.replication.throttled.rate", "leader.replication.throttled.rate")


async def alter_broker(
    session: Session, name: str, settings: Mapping[str, str], reset: Collection[str], deadline: float, *, dry_run: bool
) -> None:
    """Any other setting may be reset, since it is at its default anyway."""
    node_id, placement = session.operations.this_broker.config.node_id, session.operations.placement
    if name not in ("", str(node_id)):
        raise Refusal(Error.INVALID_REQUEST, f"this is broker {node_id}: ask the one whose settings these are")
    if not settings.keys() <= set(RATES):
        why = f"only {' and '.join(RATES)} can be altered: a broker takes its other settings at its start"
        raise Refusal(Error.INVALID_REQUEST, why)
    for setting, value in settings.items():
        if not re.fullmatch(r"[1-9][0-9]{0,18}", value.strip()) or int(value) >= 2**63:
            raise Refusal(Error.INVALID_REQUEST, f"{setting} is {value[:100]!r}: give bytes a second, 1 or more")
    changes = bool(settings) or any(rate in reset for rate in RATES)
    rate = min(map(int, settings.values()), default=None)
    await placement.set_standing_throttle(session.caller, rate, deadline, dry_run=dry_run or not changes)
