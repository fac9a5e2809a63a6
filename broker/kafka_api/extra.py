"""Whether the `kafka` extra is installed, found out without importing its library, which is slow to import."""

from __future__ import annotations

import re
from functools import cache

_REQUIREMENT = "kafka-python>=3.0.13,<3.1"


@cache
def missing_extra() -> str | None:
    """What is wrong and what to install, or None if the Kafka port can be served."""
    from importlib import metadata  # Every command imports this module, and few call this.

    try:
        found = metadata.version("kafka-python")
    except metadata.PackageNotFoundError:
        found = None
    if found and (match := re.match(r"3\.0\.([0-9]+)", found)) and int(match[1]) >= 13:
        return None
    instead = f", and kafka-python {found} is installed instead" if found else ""
    return f"the Kafka port needs Skidway's `kafka` extra{instead}: run `pip install '{_REQUIREMENT}'`"
