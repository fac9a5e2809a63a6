"""`skidway user`: who may log in, and how. No secret is ever an argument, where `ps` and the shell's history see it."""

from __future__ import annotations

import secrets
import sys
from dataclasses import asdict
from typing import Annotated

from cyclopts import App, Parameter

from skidway.client.cli.errors import UsageError
from skidway.client.cli.options import DEFAULT_CONNECTION, Connection, Flag, Json
from skidway.client.cli.output import note, show, show_json, show_table
from skidway.client.cli.text import read_text

app = App(name="user")

_SecretFile = Annotated[str | None, Parameter(allow_leading_hyphen=True)]


@app.command
def create(
    name: str,
    /,
    *,
    new_secret_file: _SecretFile = None,
    certificate: Flag = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """Add a user, without permissions. Unless told how the user logs in, makes a secret and prints it, once.

    ```
    skidway user create alice > alice.secret
    skidway user create billing --certificate
    ```

    Args:
        name: The user.
        new_secret_file: Take the user's secret from this file; - is stdin.
        certificate: Let a certificate with this common name log in.
    """
    generate = new_secret_file is None and not certificate
    secret = _secret(new_secret_file, generate)
    with connection.admin() as admin:
        admin.create_user(name, secret=secret, certificate=certificate)
    note(f"Created user {name}, who may do nothing yet: see `skidway permission grant`.")
    if generate and secret:
        show(secret)


@app.command
def alter(
    name: str,
    /,
    *,
    generate_secret: Flag = False,
    new_secret_file: _SecretFile = None,
    remove_secret: Flag = False,
    certificate: Annotated[bool | None, Parameter(negative="--no-certificate")] = None,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """Change how a user logs in. Clients that logged in the old way are cut off.

    ```
    skidway user alter alice --generate-secret > alice.secret
    skidway user alter alice --certificate --remove-secret
    ```

    Args:
        name: The user.
        generate_secret: Make a new secret, and print it.
        new_secret_file: Take the new secret from this file; - is stdin.
        remove_secret: Leave the user without a secret.
        certificate: Whether a certificate with this common name logs in.
    """
    ways = generate_secret + remove_secret + (new_secret_file is not None)
    if ways > 1:
        raise UsageError("give only one of --generate-secret, --new-secret-file and --remove-secret")
    if not ways and certificate is None:
        raise UsageError("there is nothing to change: see `skidway user alter --help`")
    secret = _secret(new_secret_file, generate_secret)
    with connection.admin() as admin:
        admin.alter_user(name, secret=secret, remove_secret=remove_secret, certificate=certificate)
    note(f"Changed user {name}.")
    if generate_secret and secret:
        show(secret)


@app.command
def delete(name: str, /, *, connection: Connection = DEFAULT_CONNECTION) -> None:
    """Remove a user with the user's permissions, and cut off the user's clients.

    ```
    skidway user delete alice
    ```

    Args:
        name: The user.
    """
    with connection.admin() as admin:
        admin.delete_user(name)
    note(f"Deleted user {name}.")


@app.command(name="list")
def list_users(*, json: Json = False, connection: Connection = DEFAULT_CONNECTION) -> None:
    """List the users. `admin`, whom the brokers' --admin-secret-file defines, is not among them.

    ```
    skidway user list
    ```
    """
    with connection.admin() as admin:
        users = admin.list_users()
    if json:
        show_json([asdict(user) for user in users])
    elif not users:
        note("There are no users. `skidway user create NAME` adds one.")
    else:
        rows = [(u.name, _yes(u.has_secret), _yes(u.certificate), len(u.permissions)) for u in users]
        show_table(("user", "secret", "certificate", "permissions"), rows)


def _secret(file: str | None, generate: bool) -> str | None:
    if file is None:
        return secrets.token_hex(24) if generate else None
    return (sys.stdin.read() if file == "-" else read_text(file)).strip("\r\n")


def _yes(value: bool) -> str:
    return "yes" if value else "no"
