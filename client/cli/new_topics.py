"""Tells the user when a command's topic is not there. A broker that makes topics on first use would hide a typo."""

from __future__ import annotations

import difflib
from collections.abc import Callable

from skidway.client import PermissionDeniedError, UnknownTopicError
from skidway.client.cli.errors import CommandFailed
from skidway.client.cli.options import Connection
from skidway.client.cli.output import note


def note_if_new(connection: Connection, topic: str, use: Callable[[], object]) -> None:
    """If the topic is missing, calls `use`, which has the broker make it or raises."""
    with connection.admin() as admin:
        names = {known.name.lower(): known.name for known in admin.list_topics(include_internal=True)}
        if topic in names.values():
            return
        try:
            admin.describe_topic(topic)  # The listing may come from a broker that has not heard of it yet.
        except UnknownTopicError:
            pass
        except PermissionDeniedError:
            return  # The command's own call names the permission that it needs.
        else:
            return
    advice = "".join(
        f" Did you mean {names[near]}?" for near in difflib.get_close_matches(topic.lower(), names, 1, 0.75)
    )
    try:
        use()
    except UnknownTopicError as error:
        raise CommandFailed(f"{str(error).rstrip('.')}.{advice}") from None
    note(f"Topic {topic} did not exist, so the broker made it.{advice}")
