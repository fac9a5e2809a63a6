"""Runs the group logic on the partitions of the commits topic that this node leads."""

from skidway.broker.node.groups.service import Groups

__all__ = ["Groups"]
