"""The `skidway` command: the client's commands, and those that need the broker."""

from __future__ import annotations

import sys

from skidway.client.cli.app import build_app, run


def main() -> None:
    app = build_app()
    app.command("skidway.broker.commands.serve:serve", name="serve", help="Run one broker.")
    app.command("skidway.broker.commands.dev:dev", name="dev", help="Run a cluster on this machine, for development.")
    sys.exit(run(app))
