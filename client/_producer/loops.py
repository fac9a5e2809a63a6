"""The producer's loops over records: compiled if this build has the kernel, and otherwise in Python."""

from typing import TYPE_CHECKING

from skidway.wire.kernel import COMPILED

if TYPE_CHECKING or not COMPILED:
    from skidway.client._producer.appender import Appender, BatchBody, OpenBatches, Place, choose_partitions, is_plain
else:
    from skidway.client._producer._kernel import Appender, BatchBody, OpenBatches, Place, choose_partitions, is_plain

__all__ = ["Appender", "BatchBody", "OpenBatches", "Place", "choose_partitions", "is_plain"]
