"""A broker's settings, from flags, `SKIDWAY_*` variables and a config file, in that order of precedence."""

from __future__ import annotations

import difflib
import os
import re
import socket
import tomllib
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from skidway.broker.config import (
    DEFAULT_MEMORY_BUDGET,
    MIN_MEMORY_BUDGET,
    Address,
    NodeConfig,
    NodeError,
    check_node_id,
    parse_address,
    parse_voters,
)
from skidway.broker.security.config import NAMES as SECURITY_NAMES
from skidway.broker.security.config import SecurityConfig, resolve_security
from skidway.client.cli.errors import UsageError
from skidway.client.cli.units import parse_duration, parse_size

NAMES = (
    "data-dir",
    "listen",
    "advertise",
    "node-id",
    "voters",
    "rack",
    "auto-create-topics",
    "default-partitions",
    "commit-retention",
    "memory-budget",
    "http-listen",
    "kafka-listen",
    "kafka-advertise",
    "direct-listen",
    "direct-advertise",
    "log-level",
    *SECURITY_NAMES,
)
LOG_LEVELS = ("debug", "info", "warning", "error")

_DEFAULT_LISTEN = "127.0.0.1:7400"
_MAX_DEFAULT_PARTITIONS = 1000  # A mistyped name makes a topic, and a cluster holds only 20,000 partitions.
_SWITCH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Settings:
    data_dir: Path
    listen: Address
    log_level: str
    node: NodeConfig
    security: SecurityConfig
    kafka_listen: Address | None = None
    http_listen: Address | None = None
    direct_listen: Address | None = None
    direct_advertise: Address | None = None


def from_environment(environment: Mapping[str, str]) -> dict[str, str]:
    found = {name: environment.get("SKIDWAY_" + name.upper().replace("-", "_"), "") for name in NAMES}
    return {name: text for name, text in found.items() if text}


def from_toml(text: str, path: Path) -> dict[str, str]:
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise NodeError(f"{path} is not valid TOML: {error}. {_toml_remedy(text, str(error))}") from None
    found: dict[str, str] = {}
    for key, value in table.items():
        name = re.sub(r"[_ ]", "-", key.strip().lower())
        if name not in NAMES:
            close = difflib.get_close_matches(name, NAMES, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(NAMES)}"
            raise NodeError(f"{path} has an unknown setting {key!r}: {hint}")
        if name in found:
            raise NodeError(f"{path} sets {name} twice: remove one")
        if isinstance(value, dict) or (isinstance(value, list) and name != "voters"):
            raise NodeError(f"{path} gives {key} several values: give it one")
        found[name] = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        try:
            os.fsencode(found[name])
        except UnicodeEncodeError as error:
            raise NodeError(
                f"{path} gives {key} a character that this locale's {error.encoding} lacks: set PYTHONUTF8=1"
            ) from None
    return found


def _toml_remedy(text: str, error: str) -> str:
    """What is pasted from a page brings characters that look right."""
    if place := re.search(r"line ([0-9]+), column ([0-9]+)", error):
        rest = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :]
        if rest.startswith("```"):
            return "That is a code fence: remove the line"
        if rest and not rest[0].isascii() and not rest[0].isalnum():
            return f"It has a {unicodedata.name(rest[0], ascii(rest[0])).lower()} there: type the line again in ASCII"
    return 'Text needs quotes: listen = "127.0.0.1:7400"'


def resolve(values: Mapping[str, str]) -> Settings:
    voters = parse_voters(values["voters"]) if "voters" in values else {}
    if voters and "node-id" not in values:
        raise NodeError(
            "--voters needs --node-id: give this node's id in that list, or a new one to join without a vote"
        )
    node_id = _node_id(values.get("node-id", "1"))
    listen = parse_address(values.get("listen", _DEFAULT_LISTEN), "--listen")
    if "advertise" in values:
        advertise = parse_address(values["advertise"], "--advertise")
        if advertise.is_wildcard:
            raise NodeError(f"--advertise is {advertise}: give an address that clients can connect to")
    elif node_id in voters:
        advertise = parse_address(voters[node_id])
        if advertise.port != listen.port:
            raise NodeError(
                f"--voters has node {node_id} at {advertise}, but --listen is {listen}: make the ports agree, "
                "or give --advertise if a port is mapped to another"
            )
    else:
        advertise = Address(socket.gethostname(), listen.port) if listen.is_wildcard else listen
    if any(address == str(advertise) and node != node_id for node, address in voters.items()):
        raise NodeError(f"--voters gives {advertise} to another node than {node_id}: correct --node-id or --listen")
    log_level = values.get("log-level", "info").strip().lower()
    if log_level not in LOG_LEVELS:
        raise NodeError(f"--log-level is {log_level!r}: use one of {', '.join(LOG_LEVELS)}")
    kafka_listen, kafka_advertise = _kafka_addresses(values, listen, advertise)
    data_dir = Path(values.get("data-dir", "skidway-data")).expanduser()
    node = NodeConfig(
        node_id=node_id,
        advertise=str(advertise),
        voters=voters or {node_id: str(advertise)},
        auto_create_topics=_switch(values, "auto-create-topics"),
        default_partitions=default_partitions(values.get("default-partitions", "1")),
        kafka_advertise=kafka_advertise,
        rack=_rack(values.get("rack", "")),
        commit_retention=_commit_retention(values.get("commit-retention", "off")),
        data_dir=str(data_dir.absolute()),
        memory_budget=_memory_budget(values.get("memory-budget", str(DEFAULT_MEMORY_BUDGET))),
    )
    peer_address = voters.get(node_id, str(advertise)) if voters else None
    secured = resolve_security(values, peer_address, _switch(values, "auth"), _switch(values, "insecure"))
    http_listen = parse_address(values["http-listen"], "--http-listen") if "http-listen" in values else None
    if http_listen is not None and http_listen in (listen, kafka_listen):
        raise NodeError(f"--http-listen is {http_listen}, which another listener has: give each its own port")
    direct = _direct_addresses(values, listen, kafka_listen, http_listen)
    return Settings(data_dir, listen, log_level, node, secured, kafka_listen, http_listen, *direct)


def _direct_addresses(values: Mapping[str, str], *others: Address | None) -> tuple[Address | None, Address | None]:
    if "direct-listen" not in values:
        if "direct-advertise" in values:
            raise NodeError("--direct-advertise needs --direct-listen: give the address on which to open that port")
        return None, None
    direct = parse_address(values["direct-listen"], "--direct-listen")
    for other in filter(None, others):
        if other.port == direct.port and (other.host == direct.host or other.is_wildcard or direct.is_wildcard):
            raise NodeError(f"--direct-listen is {direct}, whose port another listener has: give each its own")
    if "direct-advertise" not in values:
        return direct, None
    advertised = parse_address(values["direct-advertise"], "--direct-advertise")
    if advertised.is_wildcard:
        raise NodeError(f"--direct-advertise is {advertised}: give an address that clients can connect to")
    return direct, advertised


def _kafka_addresses(values: Mapping[str, str], listen: Address, advertise: Address) -> tuple[Address | None, str]:
    if "kafka-listen" not in values:
        if "kafka-advertise" in values:
            raise NodeError("--kafka-advertise needs --kafka-listen: give the address on which to open the Kafka port")
        return None, ""
    kafka = parse_address(values["kafka-listen"], "--kafka-listen")
    if kafka.port == listen.port and (kafka.host == listen.host or kafka.is_wildcard or listen.is_wildcard):
        raise NodeError(f"--kafka-listen and --listen both use port {kafka.port}: give each its own")
    if "kafka-advertise" not in values:
        return kafka, str(Address(advertise.host, kafka.port) if kafka.is_wildcard else kafka)
    advertised = parse_address(values["kafka-advertise"], "--kafka-advertise")
    if advertised.is_wildcard:
        raise NodeError(f"--kafka-advertise is {advertised}: give an address that clients can connect to")
    return kafka, str(advertised)


def default_partitions(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()) or not 1 <= int(text) <= _MAX_DEFAULT_PARTITIONS:
        raise NodeError(f"--default-partitions is {text!r}: use a whole number from 1 to {_MAX_DEFAULT_PARTITIONS}")
    return int(text)


def _rack(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._/-]{0,100}", text.strip()):
        raise NodeError(f"--rack is {text!r}: use up to 100 of the characters a-z A-Z 0-9 . _ - /")
    return text.strip()


def _commit_retention(text: str) -> float | None:
    if text.strip().lower() in ("off", "false", "forever", "-1"):
        return None
    remedy = "give a time of 1s or more with its unit, such as 7d, or `off` to keep commits"
    # Kafka's setting is in minutes and a topic's in milliseconds, and a wrong guess would delete commits.
    if not re.search(r"[A-Za-z]", text):
        raise NodeError(f"--commit-retention is {text!r}, which has no unit: {remedy}")
    try:
        seconds = parse_duration(text)
    except UsageError as error:
        raise NodeError(f"--commit-retention: {error}") from None
    if seconds < 1:
        raise NodeError(f"--commit-retention is {text!r}: {remedy}")
    return seconds


def _memory_budget(text: str) -> int:
    try:
        size = parse_size(text)
    except UsageError as error:
        raise NodeError(f"--memory-budget: {error}") from None
    if size < MIN_MEMORY_BUDGET:
        raise NodeError(f"--memory-budget is {text!r}: give {MIN_MEMORY_BUDGET >> 20}MiB or more, with its unit")
    return size


def _node_id(text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,18}", text.strip()):
        raise NodeError(f"--node-id is {text!r}: use a whole number")
    return check_node_id(int(text), "--node-id")


def _switch(values: Mapping[str, str], name: str) -> bool:
    text = values.get(name, "false").strip().lower()
    if text not in _SWITCH:
        raise NodeError(f"{name} is {text!r}: use true or false")
    return _SWITCH[text]
