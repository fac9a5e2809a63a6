"""A member of a classic group that sends each request when it is told to."""

from skidway.coordinator.groups.consumer_protocol import write_subscription
from tests.waiting import wait_for

LOADING = (14, 15, 16)


def fetch_commits(wire, group, topic=None, partitions=(0,), version=5):
    topics = topic and [wire.naming(topic, "name", version >= 10) | {"partition_indexes": list(partitions)}]
    if version >= 8:
        (reply,) = wire.call("OffsetFetch", version, groups=[{"group_id": group, "topics": topics}]).groups
    else:
        reply = wire.call("OffsetFetch", version, group_id=group, topics=topics)
    commits = [
        (found.name or topic, p.partition_index, p.committed_offset, p.committed_leader_epoch, p.metadata, p.error_code)
        for found in reply.topics
        for p in found.partitions
    ]
    return reply.error_code, sorted(commits)


def await_coordinator(wire, group):
    """For a cluster of one."""
    wait_for(lambda: wire.call("FindCoordinator", 2, key=group).error_code == 0, "a coordinator")
    wait_for(lambda: fetch_commits(wire, group)[0] not in LOADING, "the coordinator to load")


class Member:
    def __init__(self, wire, group, topic, instance=None):
        self.wire, self.group, self.topic, self.instance = wire, group, topic, instance
        self.id, self.generation = "", -1

    def send_join(self, version=5, protocols=("range",), **fields):
        offered = [{"name": name, "metadata": write_subscription([self.topic])} for name in protocols]
        usual = {"session_timeout_ms": 30_000, "rebalance_timeout_ms": 30_000, "protocol_type": "consumer"}
        receive = self.wire.send("JoinGroup", version, protocols=offered, **(usual | self._who() | fields))

        def joined():
            reply = receive()
            if reply.error_code in (0, 79):
                self.id, self.generation = reply.member_id, reply.generation_id
            return reply

        return joined

    def join(self, version=5, **fields):
        return self.send_join(version, **fields)()

    def send_sync(self, assignments=None, version=3, **fields):
        given = [{"member_id": member, "assignment": data} for member, data in (assignments or {}).items()]
        return self.wire.send("SyncGroup", version, assignments=given, **(self._when() | fields))

    def sync(self, assignments=None, version=3, **fields):
        reply = self.send_sync(assignments, version, **fields)()
        return reply.error_code, reply.assignment

    def heartbeat(self, version=3, **fields):
        return self.wire.call("Heartbeat", version, **(self._when() | fields)).error_code

    def commit(self, offset, partition=0, metadata="", version=7, generation=None, topic=None, **fields):
        given = {
            "partition_index": partition,
            "committed_offset": offset,
            "committed_metadata": metadata,
            "committed_leader_epoch": 0,
        }
        reply = self.wire.call(
            "OffsetCommit",
            version,
            generation_id_or_member_epoch=self.generation if generation is None else generation,
            topics=[self.wire.naming(topic or self.topic, "name", version >= 10) | {"partitions": [given]}],
            **(self._who() | fields),
        )
        return reply.topics[0].partitions[0].error_code

    def leave(self, version=3):
        named = [{"member_id": self.id, "group_instance_id": self.instance}]
        reply = self.wire.call("LeaveGroup", version, group_id=self.group, member_id=self.id, members=named)
        return reply.error_code, [member.error_code for member in reply.members]

    def _who(self):
        return {"group_id": self.group, "member_id": self.id, "group_instance_id": self.instance}

    def _when(self):
        return self._who() | {"generation_id": self.generation}
