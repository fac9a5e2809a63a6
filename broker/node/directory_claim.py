"""Keeps the data directory's identity file and seed in step with the metadata, off the event loop.

An empty directory is claimed before its node registers, so no record is ever stored in one that lacks an identity.
"""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from functools import partial

import structlog

from skidway.broker.config import NodeConfig, NodeError
from skidway.broker.node import identity
from skidway.broker.node.membership import Membership
from skidway.broker.storage.disk import Offload
from skidway.broker.storage.files import DamagedFile
from skidway.broker.storage.watch import WatchedDisk
from skidway.broker.storage.work import Worker
from skidway.coordinator.metadata.image import Image

_RETRY_SECONDS = 1.0

log = structlog.get_logger()


class DirectoryClaim:
    def __init__(self, config: NodeConfig, disk: WatchedDisk, offload: Offload, membership: Membership) -> None:
        self.cluster_id = ""
        """Empty until the identity file has been read or written."""
        self.is_new = False
        self._config = config
        self._disk = disk
        self._worker = Worker(offload)
        self._membership = membership
        self._unclaimed_topics: Collection[str] = ()

    @property
    def delays_registration(self) -> bool:
        return not self.cluster_id and not self._unclaimed_topics and not self._membership.epoch

    async def read(self) -> None:
        """Raises `NodeError` if the directory is another node's."""
        try:
            found = await self._worker.run(partial(identity.read_identity, self._disk))
            self.is_new = found is None
        except DamagedFile:
            log.warning("the identity file is damaged; it will be written again from the metadata")
            found = None
        if found is not None:
            found.check(self._config)
            self._adopt(found)
        self._membership.seed = await self._worker.run(partial(identity.read_seed, self._disk))

    def found_logs(self, topic_ids: Collection[str]) -> None:
        if not self.cluster_id:
            self._unclaimed_topics = topic_ids

    def check_cluster(self, cluster_id: str) -> None:
        if self.cluster_id and cluster_id != self.cluster_id:
            raise NodeError(
                f"the data directory belongs to cluster {self.cluster_id}, but the metadata is that of cluster "
                f"{cluster_id}: use this node's own directory, or an empty one"
            )

    def check_logs(self, image: Image) -> None:
        """Logs that current metadata does not name are deleted, so first be sure that it is their metadata."""
        if self._unclaimed_topics and not any(topic_id in image.topics_by_id for topic_id in self._unclaimed_topics):
            raise NodeError(
                "the data directory has no identity file, and holds logs that this cluster does not know: "
                "use this node's own directory, or an empty one"
            )
        self._unclaimed_topics = ()

    async def run(self) -> None:
        while True:
            await self._membership.changed.until(self._is_behind, float("inf"))
            try:
                await self.store()
            except OSError as error:  # A full disk, which takes no records either, only puts it off.
                if not self.cluster_id:
                    log.error("cannot write the identity file", reason=str(error))
                await asyncio.sleep(_RETRY_SECONDS)

    async def store(self) -> None:
        """Raises OSError."""
        membership = self._membership
        if self._identity_is_behind():
            image, voters = membership.image, tuple(sorted(self._config.voters))
            claimed = identity.Identity(image.cluster_id, self._config.node_id, voters, image.feature_level)
            await self._worker.run(partial(identity.write_identity, self._disk, claimed))
            self._adopt(claimed)
            membership.beat_soon()
        if self._seed_is_spent():
            await self._worker.run(partial(identity.remove_seed, self._disk))
            membership.seed = None

    def _is_behind(self) -> bool:
        return self._identity_is_behind() or self._seed_is_spent()

    def _identity_is_behind(self) -> bool:
        membership = self._membership
        if not membership.image.cluster_id or self._unclaimed_topics or self._disk.is_gone:
            return False
        # Its format is the feature level, which closes the directory to earlier releases.
        level_rose = bool(membership.epoch) and membership.image.feature_level > membership.peers.stored_level
        return not self.cluster_id or level_rose

    def _seed_is_spent(self) -> bool:
        return self._membership.seed is not None and bool(self._membership.epoch)

    def _adopt(self, stored: identity.Identity) -> None:
        self.cluster_id, self._membership.peers.stored_level = stored.cluster_id, stored.feature_level
        self._disk.marker = identity.IDENTITY_FILE
