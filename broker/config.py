"""One node's settings, checked."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

MAX_NODE_ID = 2**31 - 1
DEFAULT_MEMORY_BUDGET = 1024 * 1024 * 1024
MIN_MEMORY_BUDGET = 16 * 1024 * 1024

_ADDRESS = re.compile(r"(?:\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<host>[A-Za-z0-9._-]+)):(?P<port>[0-9]{1,5})")


class NodeError(Exception):
    """The node cannot start or go on. The message is for the operator: it names the cause and the remedy."""


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")


@dataclass(frozen=True)
class NodeConfig:
    node_id: int
    advertise: str
    """Where clients are sent. Other nodes use it too, unless this one is a voter."""
    voters: Mapping[int, str]
    """The address of each voter. A lone node is its own."""
    auto_create_topics: bool = False
    default_partitions: int = 1
    kafka_advertise: str = ""
    rack: str = ""
    commit_retention: float | None = None
    """The seconds for which an idle group keeps its commits. None is for ever."""
    data_dir: str = ""
    """Only to be shown. The node reaches the directory through its `Environment`."""
    memory_budget: int = DEFAULT_MEMORY_BUDGET
    """The bytes that clients' requests and replies may hold, on all ports together."""

    @property
    def is_voter(self) -> bool:
        return self.node_id in self.voters

    @property
    def majority(self) -> int:
        return len(self.voters) // 2 + 1


def parse_address(text: str, setting: str = "the address") -> Address:
    match = _ADDRESS.fullmatch(text.strip())
    if match is None or not 1 <= int(match["port"]) <= 65535:
        raise NodeError(f"{setting} is {text!r}: write HOST:PORT with a port from 1 to 65535, such as 127.0.0.1:7400")
    return Address(match["v6"] or match["host"], int(match["port"]))


def check_node_id(node_id: int, setting: str) -> int:
    if not 0 <= node_id <= MAX_NODE_ID:
        raise NodeError(f"{setting} is {node_id}: use a whole number from 0 to {MAX_NODE_ID}")
    return node_id


def parse_voters(text: str) -> dict[int, str]:
    voters: dict[int, str] = {}
    for entry in filter(None, re.split(r"[\s,]+", text)):
        number, at, rest = entry.partition("@")
        if not at or not re.fullmatch(r"[0-9]{1,10}", number):
            raise NodeError(f"--voters has {entry!r}: write each as ID@HOST:PORT, such as 1@10.0.0.1:7400")
        node, address = check_node_id(int(number), "a voter's id"), parse_address(rest, f"voter {number}'s address")
        if address.is_wildcard:
            raise NodeError(f"voter {node}'s address is {address}: give one that the other nodes can connect to")
        if node in voters or str(address) in voters.values():
            raise NodeError(f"--voters repeats the id or the address of {entry!r}: give each voter its own")
        voters[node] = str(address)
    if len(voters) not in (1, 3, 5):
        raise NodeError(
            f"--voters lists {len(voters)} nodes: list 1, 3 or 5. "
            "Further brokers join with the same list and an id that is not in it"
        )
    return dict(sorted(voters.items()))
