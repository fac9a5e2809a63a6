"""`skidway serve`."""

from __future__ import annotations

import os
from pathlib import Path

from skidway.broker.commands import settings
from skidway.broker.commands.imports import quick_imports
from skidway.broker.config import NodeError
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.text import read_text


def serve(
    *,
    data_dir: str | None = None,
    listen: str | None = None,
    advertise: str | None = None,
    node_id: int | None = None,
    voters: str | None = None,
    rack: str | None = None,
    auto_create_topics: bool = False,
    default_partitions: int | None = None,
    commit_retention: str | None = None,
    memory_budget: str | None = None,
    http_listen: str | None = None,
    kafka_listen: str | None = None,
    kafka_advertise: str | None = None,
    direct_listen: str | None = None,
    direct_advertise: str | None = None,
    tls_cert: str | None = None,
    tls_key: str | None = None,
    tls_ca: str | None = None,
    auth: bool = False,
    cluster_secret_file: str | None = None,
    admin_secret_file: str | None = None,
    insecure: bool = False,
    log_level: str | None = None,
    config: Path | None = None,
) -> None:
    """Run one broker until SIGTERM or Ctrl-C, which hand its partitions over first.

    Parameters
    ----------
    data_dir
        Where the records and the metadata are kept. Default: ./skidway-data
    listen
        HOST:PORT for clients and other nodes. Default: 127.0.0.1:7400
    advertise
        HOST:PORT to which clients are sent. Default: this node's entry in --voters, or else --listen.
    node_id
        This node's number. Required with --voters; otherwise 1.
    voters
        ID@HOST:PORT of the 1, 3 or 5 nodes that keep the metadata, joined by commas; the same list on every node.
        A node whose id is not listed joins without a vote. Default: a cluster of one.
    rack
        The rack or zone of this node. A partition's replicas go to different ones where they can.
    auto_create_topics
        Create a topic when a client first uses it.
    default_partitions
        The partitions of a new topic for which no number is given; the same on every node. Default: 1
    commit_retention
        Delete the commits of a group that has had no member and no new commit for this long, such as 7d; the same on
        every node. Default: off
    memory_budget
        The memory that clients' requests and replies may hold, on all ports together, such as 512MiB. Past it, they
        wait or are refused. Default: 1GiB
    http_listen
        HOST:PORT for the console, /metrics, /healthz and /readyz, such as 127.0.0.1:8400. Default: no HTTP port.
    kafka_listen
        HOST:PORT for Kafka clients, such as 127.0.0.1:9092. Default: no Kafka port.
    kafka_advertise
        HOST:PORT to which Kafka clients are sent. Default: --kafka-listen, with the host of --advertise for 0.0.0.0.
    direct_listen
        HOST:PORT for the direct port, a faster way for the Python client's records and for replication, such as
        127.0.0.1:7500. Default: no direct port.
    direct_advertise
        HOST:PORT at which others reach it. Default: --direct-listen, with the host that each has dialled for 0.0.0.0.
    tls_cert
        This node's certificate, in PEM. Turns TLS on for every listener and between nodes. Re-read when it changes,
        as are the four files below.
    tls_key
        Its private key.
    tls_ca
        The CAs that sign the nodes' and the clients' certificates.
    auth
        Require every caller to log in, and deny what no permission allows. Needs TLS and --cluster-secret-file.
    cluster_secret_file
        A file with the secret by which the nodes know each other; the same on every node.
    admin_secret_file
        A file with the secret of the user `admin`, who may do everything; the same on every node.
    insecure
        Listen beyond loopback without TLS and --auth.
    log_level
        debug, info, warning or error. Default: info
    config
        A TOML file of settings. Flags and variables override it.
    """
    flags = {
        "data-dir": data_dir,
        "listen": listen,
        "advertise": advertise,
        "node-id": node_id,
        "voters": voters,
        "rack": rack,
        "auto-create-topics": auto_create_topics or None,
        "default-partitions": default_partitions,
        "commit-retention": commit_retention,
        "memory-budget": memory_budget,
        "http-listen": http_listen,
        "kafka-listen": kafka_listen,
        "kafka-advertise": kafka_advertise,
        "direct-listen": direct_listen,
        "direct-advertise": direct_advertise,
        "tls-cert": tls_cert,
        "tls-key": tls_key,
        "tls-ca": tls_ca,
        "auth": auth or None,
        "cluster-secret-file": cluster_secret_file,
        "admin-secret-file": admin_secret_file,
        "insecure": insecure or None,
        "log-level": log_level,
    }
    if config is None and os.environ.get("SKIDWAY_CONFIG"):
        config = Path(os.environ["SKIDWAY_CONFIG"])
    try:
        values = settings.from_toml(read_text(config), config) if config else {}
        values |= settings.from_environment(os.environ)
        values |= {name: str(value) for name, value in flags.items() if value is not None}
        resolved = settings.resolve(values)
    except NodeError as error:
        raise UsageError(str(error)) from None

    with quick_imports():  # Only now, as help and errors do without it.
        from skidway.broker.commands.process import run_broker

    try:
        run_broker(resolved)
    except NodeError as error:
        raise CommandFailed(str(error)) from None
