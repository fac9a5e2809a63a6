"""The root of the `skidway` command, and the one place where a failure becomes a line on stderr and an exit code.

Commands are imported only when they run, so that help starts fast.
"""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from skidway.client.cli import completion
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.output import note

FAILED = 1
BAD_USAGE = 2
INTERRUPTED = 130
PIPE_CLOSED = 141

# Help that is given with a lazy command replaces its docstring's, so the examples have to be here.
_PRODUCE = """Write lines, JSON Lines, CSV or Parquet to a topic.

Exits with an error unless every record was written.

```
echo hello | skidway produce greetings
skidway produce orders orders.csv --key-field customer
tail -f app.log | skidway produce logs --compression zstd
skidway produce restored backup.jsonl --format records
```
"""
_CONSUME = """Print a topic's records.

Waits for new records until it is stopped, unless `--to-end` or `--max` ends it.

```
skidway consume orders --from "2h ago"
skidway consume orders --group billing --max 100
skidway consume orders --key customer-7 --last 5 --to-end
skidway consume orders --to-end --format jsonl > backup.jsonl
skidway consume orders --to-end --output orders.parquet
```
"""
_VERIFY = """Check that a cluster keeps the records it acknowledges.

Writes numbered records, reads them while writing and again at the end, and reports every difference. Break things
while it runs. Ctrl-C ends the writing early and still gives the report. Exits with an error on a violation, or if it
could not finish the check.

```
skidway verify
skidway verify --duration 15m --rate 20000 --json
skidway verify --transactions
skidway verify --queue
```
"""
_WORKER = """Run a Python worker in one process or several, and replace one that dies.

SIGTERM or Ctrl-C lets the running tasks finish and gives back the rest. A second one does not wait.

```
skidway worker jobs:worker --processes 4
```
"""
_MIRROR = """Copy topics from Kafka or another Skidway, with their offsets and their groups' commits.

Runs until it is stopped or every topic is promoted, unless `--to-end` ends it. The next run goes on where it stopped.

```
skidway mirror kafka://kafka-1:9092 --topic 'orders-*'
skidway mirror kafka://kafka-1:9093 --source-user mirror --source-secret-file secret.txt
skidway mirror 10.0.0.5:7400 --to-end
```
"""
_BACKUP = """Back up a running cluster to a folder or to S3, with its settings, commits and queues.

Each run adds only what is new. One that is interrupted leaves the last backup whole.

```
skidway backup /backups/skidway
skidway backup s3://backups/skidway --topic 'orders-*' --follow
skidway backup /backups/skidway --check
```
"""
_RESTORE = """Restore a backup into a running cluster. Records keep their offsets, and no topic is overwritten.

```
skidway restore /backups/skidway
skidway restore s3://backups/skidway --topic orders --rename orders=orders-old --until "2h ago"
```
"""
_COMMANDS = {
    "topic": ("topic:app", "Create, inspect, change and delete topics."),
    "produce": ("produce:produce", _PRODUCE),
    "consume": ("consume:consume", _CONSUME),
    "mirror": ("mirror:mirror", _MIRROR),
    "backup": ("backup:backup", _BACKUP),
    "restore": ("backup:restore", _RESTORE),
    "verify": ("verify.command:verify", _VERIFY),
    "bench": ("bench:bench", "Measure a cluster's throughput and latency, from this machine."),
    "group": ("group:app", "Inspect consumer groups, and move their commits."),
    "queue": ("queue:app", "Create work queues, see what holds them up, and deal with their dead letters."),
    "worker": ("worker:worker", _WORKER),
    "transaction": ("transaction:app", "See which transactions are open, and abort one."),
    "cluster": ("cluster:app", "See the brokers and their health, and move replicas between them."),
    "user": ("user:app", "Add, change and remove the users who may log in."),
    "permission": ("permission:app", "Grant, revoke and list what users may do."),
}

_HELP = """A partitioned, replicated message log.

Client commands find the cluster through `--bootstrap` or `SKIDWAY_BOOTSTRAP`, by default at 127.0.0.1:7400.

```
skidway dev --brokers 3
skidway topic create orders --partitions 6
echo hello | skidway produce orders
skidway consume orders --to-end
```
"""


def build_app() -> App:
    app = App(
        name="skidway",
        help=_HELP,
        help_format="markdown",
        version=_version,
        default_parameter=Parameter(negative=()),
        suppress_keyboard_interrupt=False,
    )
    for name, (target, help_text) in _COMMANDS.items():
        app.command(f"skidway.client.cli.{target}", name=name, help=help_text)
    app.command(completion.command_for(app), name="completion", help=completion.HELP)
    return app


def run(app: App, argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code: the integer that it returned, if any."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Or gRPC prints a line of its own for each failed handshake.
    tokens = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name must not crash a report in an ASCII locale.
    try:
        result = app(tokens, print_error=False, exit_on_error=False, result_action="return_value")
        sys.stdout.flush()
    except CycloptsError as error:
        command = " ".join(["skidway", *app.parse_commands(tokens)[0]])
        return _fail(f"{' '.join(str(error).split())} See `{command} --help`.", BAD_USAGE)
    except UsageError as error:
        return _fail(str(error), BAD_USAGE)
    except KeyboardInterrupt:
        note("skidway: interrupted")
        return INTERRUPTED
    except BrokenPipeError:
        _abandon_stdout()
        return PIPE_CLOSED
    except OSError as error:
        where = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes | os.PathLike) else ""
        try:
            sys.stdout.flush()
        except OSError:
            _abandon_stdout()
        return _fail(where + (error.strerror or str(error)), FAILED)
    except Exception as error:
        if not isinstance(error, CommandFailed) and not _is_client_error(error):
            raise
        return _fail(str(error), FAILED)
    return result if isinstance(result, int) else 0


def _is_client_error(error: Exception) -> bool:
    from skidway.client import SkidwayError

    return isinstance(error, SkidwayError)


def _fail(message: str, code: int) -> int:
    note(f"skidway: {message}")
    return code


def _abandon_stdout() -> None:
    """Python flushes stdout again as it exits, and would complain of the same failure."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _version() -> str:
    from importlib.metadata import version

    return version("skidway")
