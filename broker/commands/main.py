"""The `skidway` command: the client's commands, and those that need the broker."""

from __future__ import annotations

import sys
from typing import Annotated

from cyclopts import App, Parameter

from skidway.broker.platforms import why_no_broker
from skidway.client.cli.app import build_app, run
from skidway.client.cli.errors import CommandFailed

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

_SERVE = """Run one broker.

SIGTERM or Ctrl-C stops it, after it has handed its partitions over.
Each flag is also a variable (`--data-dir` is `SKIDWAY_DATA_DIR`) and a key of the config file (`data-dir`).

```
skidway serve
skidway serve --node-id 1 --listen 10.0.0.1:7400 --voters 1@10.0.0.1:7400,2@10.0.0.2:7400,3@10.0.0.3:7400 --insecure
```
"""

_DEV = """Run a cluster on this machine, for development.

Topics are created on first use. A broker that you kill is started again after five seconds, so that you can
watch a failover.

```
skidway dev
skidway dev --brokers 3 --data-dir ./data
```
"""

_SET_VOTERS = """Turn a stopped cluster with one voter into one with three or five.

Its records and commits are kept.
Run it on every data directory that the cluster has. Then start all the voters, new ones on empty directories.

```
skidway set-voters --data-dir ./data --voters 1@a:7400,2@b:7400,3@c:7400
```
"""

_COMMANDS = {"serve": _SERVE, "dev": _DEV, "dump": _DUMP, "certs": _CERTS, "set_voters": _SET_VOTERS}


def _refuse(*arguments: Annotated[str, Parameter(allow_leading_hyphen=True, show=False)]) -> None:
    raise CommandFailed(why_no_broker())


def build_command() -> App:
    app = build_app()
    for name, text in _COMMANDS.items():
        target = _refuse if why_no_broker() and name != "certs" else f"skidway.broker.commands.{name}:{name}"
        app.command(target, name=name.replace("_", "-"), help=text)
    return app


def main() -> None:
    sys.exit(run(build_command()))
