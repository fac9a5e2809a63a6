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

_CERTS = """Make a CA, certificates and secrets, for a trial.

Never overwrites a file. A CA and secrets that are already in the directory are used again.

```
skidway certs ./tls --hosts localhost,127.0.0.1
skidway certs ./tls --users alice
```
"""


def main() -> None:
    app = build_app()
    app.command("skidway.broker.commands.serve:serve", name="serve", help="Run one broker.")
    app.command("skidway.broker.commands.dev:dev", name="dev", help="Run a cluster on this machine, for development.")
    app.command("skidway.broker.commands.dump:dump", name="dump", help=_DUMP)
    app.command(
        "skidway.broker.commands.set_voters:set_voters",
        name="set-voters",
        help="Turn a stopped cluster with one voter into one with three or five.",
    )
    app.command("skidway.broker.commands.certs:certs", name="certs", help=_CERTS)
    sys.exit(run(app))
