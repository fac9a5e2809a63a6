"""The `skidway` command: the client's commands, and those that need the broker."""

from __future__ import annotations

import sys

from skidway.client.cli.app import build_app, run

_DUMP = """Inspect and check the data directory of a stopped broker.

Changes nothing, and exits with an error on damage.

```
skidway dump skidway-data
skidway dump skidway-data --topic orders --partition 3 --records > rescued.jsonl
skidway dump 00000000000000524288.log
```
"""


def main() -> None:
    app = build_app()
    app.command("skidway.broker.commands.serve:serve", name="serve", help="Run one broker.")
    app.command("skidway.broker.commands.dev:dev", name="dev", help="Run a cluster on this machine, for development.")
    app.command("skidway.broker.commands.dump:dump", name="dump", help=_DUMP)
    sys.exit(run(app))
