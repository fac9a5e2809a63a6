"""What the metadata says of a topic that is, or was, a copy of another cluster's."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Mirror:
    source: str
    """For people. The two ids decide whether a source is the same."""
    source_cluster_id: str
    source_topic_id: str
    epoch: int
    """Rises whenever a mirror starts, which fences the one before."""
    promoted: bool = False
