"""Reads all that a backup keeps of a cluster but its records.

Commits and queues are read before the ends of the logs, so neither is ahead of the records that the run then copies.
"""

from __future__ import annotations

from collections.abc import Callable

from skidway.client._errors import UnknownQueueError, UnknownTopicError
from skidway.client._mirror.skidway_source import SkidwaySource, ask_each
from skidway.client._mirror.source import SourceTopic
from skidway.v1 import access_pb2, admin_pb2, queue_pb2
from skidway.v1 import backup_pb2 as pb


async def take_snapshot(
    source: SkidwaySource,
    topics: list[SourceTopic],
    earlier: pb.BackupState,
    earlier_ms: int,
    note: Callable[[str], None],
    *,
    users: bool,
) -> pb.BackupState:
    """Each `next_offset` is still where the last run ended. Raises UnknownTopicError if a topic has been deleted."""
    known = {topic.name: topic for topic in earlier.topics}
    described = await ask_each(
        [topic.name for topic in topics],
        lambda name: source.call(admin_pb2.DescribeTopicRequest(name=name), admin_pb2.DescribeTopicResponse),
    )
    current = {topic.name: _topic(topic, described[topic.name], known.get(topic.name), note) for topic in topics}
    for group, commits in sorted((await source.commits(lambda _: True)).items()):
        for name, partition, offset, metadata in commits:
            if name in current and partition < len(current[name].partitions):
                current[name].partitions[partition].commits.add(group=group, offset=offset, metadata=metadata)
    queues = await _queues(source, current, known, earlier, note)
    for (name, index), (start, end) in (await source.bounds(topics)).items():
        current[name].partitions[index].start_offset, current[name].partitions[index].end_offset = start, end
    known |= current
    state = pb.BackupState(topics=[known[name] for name in sorted(known)], queues=queues)
    for topic in state.topics:
        if topic.name not in current:
            topic.last_taken_ms = topic.last_taken_ms or earlier_ms
    if users:
        exported = await source.call(access_pb2.ExportUsersRequest(), access_pb2.ExportUsersResponse)
        state.MergeFrom(pb.BackupState(has_users=True, users=exported.users))
    else:
        state.MergeFrom(pb.BackupState(has_users=earlier.has_users, users=earlier.users))
    return state


def _topic(
    topic: SourceTopic,
    reply: admin_pb2.DescribeTopicResponse,
    earlier: pb.BackupTopic | None,
    note: Callable[[str], None],
) -> pb.BackupTopic:
    if reply.topic.topic_id != topic.id:
        raise UnknownTopicError(f"Topic {topic.name!r} was deleted and made again during the backup.")
    if earlier is not None and earlier.topic_id != topic.id:
        note(f"Topic {topic.name} was deleted and made again. `restore --until` reaches the earlier one.")
        earlier = None
    kept = pb.BackupTopic(
        name=topic.name,
        topic_id=topic.id,
        replicas=min(len(partition.replicas) for partition in reply.topic.partitions),
        config={name: reply.config[name] for name in reply.overridden if not name.endswith(".throttled.replicas")},
        partitions=earlier.partitions if earlier else (),
    )
    for partition in kept.partitions:
        partition.ClearField("commits")
    kept.partitions.extend([pb.BackupPartition()] * (topic.partitions - len(kept.partitions)))
    return kept


async def _queues(
    source: SkidwaySource,
    current: dict[str, pb.BackupTopic],
    known: dict[str, pb.BackupTopic],
    earlier: pb.BackupState,
    note: Callable[[str], None],
) -> list[pb.BackupQueue]:
    """A queue stays as it was last seen once one of its topics is no longer copied, as that topic does."""

    async def export(name: str) -> queue_pb2.ExportQueueResponse | None:
        try:
            return await source.call(queue_pb2.ExportQueueRequest(name=name), queue_pb2.ExportQueueResponse)
        except UnknownQueueError:
            return None

    queues = {
        queue.name: queue
        for queue in earlier.queues
        if any(name in known and name not in current for name in queue.topic_ids)
    }
    wanted = []
    for queue in (await source.call(queue_pb2.ListQueuesRequest(), queue_pb2.ListQueuesResponse)).queues:
        lacking = {*queue.settings.topics, queue.settings.dead_letters} - current.keys()
        if not lacking:
            wanted.append(queue.name)
        elif not current.keys().isdisjoint(queue.settings.topics):
            note(f"Queue {queue.name} is left out, since its topic {min(lacking) or 'of dead letters'} is.")
    for name, exported in (await ask_each(wanted, export)).items():
        names = {*exported.settings.topics, exported.settings.dead_letters} if exported else None
        if names and names <= current.keys():
            queues[name] = pb.BackupQueue(
                name=name, exported=exported, topic_ids={n: current[n].topic_id for n in names}
            )
    return [queues[name] for name in sorted(queues)]
