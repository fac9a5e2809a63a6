"""`skidway permission`: what each user may do."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from cyclopts import App, Parameter

from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.options import DEFAULT_CONNECTION, Connection, Flag, Json
from skidway.client.cli.output import note, show_json, show_table

app = App(name="permission")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Targets:
    """What a permission is for.

    Args:
        topic: A topic's name, or a prefix followed by `*` (quote it). May be repeated.
        group: The same for groups.
        queue: The same for queues.
        transactional_id: The same for transactional ids.
        cluster: The cluster.
    """

    topic: list[str] | None = None
    group: list[str] | None = None
    queue: list[str] | None = None
    transactional_id: list[str] | None = None
    cluster: Flag = False

    def patterns(self) -> dict[str, list[str]]:
        return {kind: names or [] for kind, names in asdict(self).items() if kind != "cluster"}

    def __str__(self) -> str:
        named = [f"{kind.replace('_', ' ')} {name}" for kind, names in self.patterns().items() for name in names]
        return ", ".join(named + ["the cluster"] * self.cluster)


_NO_TARGETS = Targets()


@app.command
def grant(
    user: str, actions: str, /, *, on: Targets = _NO_TARGETS, connection: Connection = DEFAULT_CONNECTION
) -> None:
    """Allow a user to read, write or administer topics, groups, queues, transactional ids or the cluster.

    ```
    skidway permission grant shop write --topic 'orders.*'
    skidway permission grant billing read --topic 'orders.*' --group billing
    skidway permission grant alice admin --cluster
    ```

    Args:
        user: The user.
        actions: read, write, admin, describe, create or mirror, or several joined by commas.
    """
    names = _actions(actions, on)
    with connection.admin() as admin:
        admin.grant(user, names, cluster=on.cluster, **on.patterns())
    note(f"Granted {user} {' and '.join(names)} on {on}.")


@app.command
def revoke(
    user: str, actions: str, /, *, on: Targets = _NO_TARGETS, connection: Connection = DEFAULT_CONNECTION
) -> None:
    """Undo a grant, for running clients too. Name it as `permission list` shows it.

    ```
    skidway permission revoke shop write --topic 'orders.*'
    ```

    Args:
        user: The user.
        actions: read, write, admin, describe, create or mirror, or several joined by commas.
    """
    names = _actions(actions, on)
    with connection.admin() as admin:
        admin.revoke(user, names, cluster=on.cluster, **on.patterns())
    note(f"Revoked {' and '.join(names)} on {on} from {user}.")


@app.command(name="list")
def list_permissions(
    user: str | None = None, /, *, json: Json = False, connection: Connection = DEFAULT_CONNECTION
) -> None:
    """List the permissions of one user, or of all.

    ```
    skidway permission list
    skidway permission list alice --json
    ```

    Args:
        user: The user.
    """
    with connection.admin() as admin:
        users = [found for found in admin.list_users() if user in (None, found.name)]
    if user is not None and not users:
        raise CommandFailed(f"there is no user {user!r}: see `skidway user list`")
    held = [(found.name, permission) for found in users for permission in found.permissions]
    if json:
        show_json([{"user": name, **asdict(permission)} for name, permission in held])
    elif not held:
        note("There are no permissions. `skidway permission grant` gives one.")
    else:
        show_table(("user", "action", "resource", "pattern"), [(n, p.action, p.resource, p.pattern) for n, p in held])


def _actions(text: str, on: Targets) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    if not set(names) <= {"read", "write", "admin", "describe", "create", "mirror"}:
        raise UsageError(
            f"{text!r} is no action: use read, write, admin, describe, create or mirror, or several joined by commas"
        )
    if not str(on):
        raise UsageError("name what the permission is for: --topic, --group, --queue, --transactional-id or --cluster")
    return names
