"""Tells `Health` whether this node's clock is right and whether it is in touch with the voters."""

from __future__ import annotations

from datetime import timedelta

from skidway.broker.config import NodeConfig
from skidway.broker.node.clock import MAX_SKEW_MS, Clock
from skidway.broker.node.health import Ailment, Health
from skidway.broker.node.membership import Membership


def check_clock(clock: Clock, health: Health) -> None:
    skew_ms = clock.skew_ms()
    if abs(skew_ms) <= MAX_SKEW_MS:
        health.clear(Ailment.CLOCK_SKEWED)
        return
    days, rest_ms = divmod(abs(skew_ms) + 500, 86_400_000)
    distance = f"{days} d {timedelta(seconds=rest_ms // 1000)}".removeprefix("0 d ")
    health.report(
        Ailment.CLOCK_SKEWED,
        f"its clock is {distance} {'ahead of' if skew_ms > 0 else 'behind'} the other brokers', so it deletes nothing "
        "by age: set the clock",
    )


def check_contact(config: NodeConfig, membership: Membership, health: Health, now: float) -> None:
    if membership.has_lease:
        health.clear(Ailment.CUT_OFF)
    elif membership.is_cut_off:
        refuses = membership.peers.sessions.is_refusing
        reasons = [
            f"voter {node} at {config.voters[node]} {'refuses connections' if refuses(node) else 'does not answer'}"
            for node in membership.lease.lapsed_voters(now)
        ]
        health.report(
            Ailment.CUT_OFF,
            f"it is cut off from its cluster ({', '.join(reasons) or 'newer metadata does not reach it'}): "
            "check that the voters are running, and the network and firewalls in both directions",
        )
