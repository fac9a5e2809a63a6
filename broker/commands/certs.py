"""`skidway certs`."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from skidway.broker.config import NodeError
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.output import note

_MAX_DAYS = 3650
_Names = Annotated[list[str] | None, Parameter(consume_multiple=True)]


def certs(directory: Path, /, *, hosts: _Names = None, users: _Names = None, days: int = 365) -> None:
    """Make a CA, certificates and secrets, for a trial.

    Parameters
    ----------
    directory
        Where the files go.
    hosts
        Make node.crt, which all brokers share, for these names (`*.DOMAIN` too) and IP addresses, joined by commas.
    users
        Make a client certificate, user-NAME.crt, for each of these, joined by commas.
    days
        How long the certificates last.
    """
    host_names, user_names = _split(hosts or ()), _split(users or ())
    if not host_names and not user_names:
        raise UsageError("give --hosts with every name by which the brokers are reached: --hosts localhost,127.0.0.1")
    if not 1 <= days <= _MAX_DAYS:
        raise UsageError(f"--days is {days}: use 1 to {_MAX_DAYS}")

    from skidway.broker.security.trial import make_credentials  # Slow to import.

    try:
        written = make_credentials(directory, host_names, user_names, days)
    except NodeError as error:
        raise CommandFailed(str(error)) from None
    note(f"Wrote {', '.join(path.name for path in written)}.")
    if host_names:
        for line in _next_steps(directory):
            note(line)


def _split(values: Sequence[str]) -> list[str]:
    return [name for value in values for name in re.split(r"[\s,]+", value) if name]


def _next_steps(directory: Path) -> list[str]:
    def file(name: str) -> str:
        return shlex.quote(str(directory / name))

    return [
        "Brokers do not need ca.key: keep it to yourself. Start each with:",
        f"  skidway serve --tls-cert {file('node.crt')} --tls-key {file('node.key')} --tls-ca {file('ca.crt')} \\",
        f"    --auth --cluster-secret-file {file('cluster.secret')} --admin-secret-file {file('admin.secret')}",
        "Then act as the administrator with:",
        f"  export SKIDWAY_CA_FILE={file('ca.crt')} SKIDWAY_USER=admin SKIDWAY_SECRET_FILE={file('admin.secret')}",
    ]
