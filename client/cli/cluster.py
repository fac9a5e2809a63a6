"""`skidway cluster`: the brokers and their health."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict

from cyclopts import App

from skidway.client import ClusterDescription
from skidway.client.cli import moves
from skidway.client.cli.options import DEFAULT_CONNECTION, Connection, Json
from skidway.client.cli.output import count, show, show_json, show_table

_TOPICS_NAMED = 10

app = App(name="cluster")
for command in (moves.rebalance, moves.drain, moves.moves):
    app.command(command)


@app.command
def status(*, json: Json = False, connection: Connection = DEFAULT_CONNECTION) -> None:
    """Show the brokers and their versions, the controller, and how many partitions are in trouble.

    ```
    skidway cluster status
    skidway cluster status --json | jq .under_replicated_partitions
    ```
    """
    with connection.admin() as admin:
        cluster = admin.describe_cluster()
    if json:
        show_json(asdict(cluster))
        return
    live = sum(broker.state == "live" for broker in cluster.brokers)
    controller = "no controller" if cluster.controller is None else f"controller {cluster.controller}"
    show(
        f"Cluster {cluster.cluster_id}: {live} of {count(len(cluster.brokers), 'broker')} live, {controller}, "
        f"feature level {cluster.feature_level}"
    )
    show(
        f"{count(cluster.topics, 'topic')}, {count(cluster.partitions, 'partition')} (Skidway's own included): "
        f"{cluster.under_replicated_partitions:,} under-replicated, {cluster.leaderless_partitions:,} without a leader"
        + (f", {cluster.moving_partitions:,} moving" if cluster.moving_partitions else "")
    )
    show()
    show_table(
        ("node", "address", "state", "role", "replicas", "leaders", "version", "rack"),
        [
            (
                b.node_id,
                b.address,
                f"{b.state}, {'draining' if b.replicas else 'drained'}" if b.draining else b.state,
                "controller" if b.node_id == cluster.controller else "voter" if b.voter else "broker",
                b.replicas,
                b.leaders,
                b.version,
                b.rack,
            )
            for b in cluster.brokers
        ],
    )
    for advice in _advice(cluster):
        show()
        show(advice)


def _advice(cluster: ClusterDescription) -> Iterator[str]:
    if cluster.default_replicas is None:
        yield "The broker that answered runs Skidway 0.1, which reports no versions: ask an upgraded one."
    for node in cluster.brokers_with_sick_disks:
        yield f"Broker {node} has trouble with its disk, and rejoins once that works: its log and /readyz say more."
    if waits_for := cluster.feature_level_waits_for:
        yield f"The feature level rises once these brokers are upgraded and live: {', '.join(map(str, waits_for))}."
    if topics := cluster.topics_with_fewer_replicas:
        more = f", and {len(topics) - _TOPICS_NAMED:,} more that --json lists" if len(topics) > _TOPICS_NAMED else ""
        yield (
            f"Topics with fewer replicas than the default of {cluster.default_replicas}: "
            f"{', '.join(topics[:_TOPICS_NAMED])}{more}. "
            f"Add replicas with `skidway topic alter NAME --replicas {cluster.default_replicas}`."
        )
