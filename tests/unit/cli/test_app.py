import errno
import json
import subprocess
import sys
from datetime import datetime

import pytest

from skidway.client import SkidwayError
from skidway.client.cli.app import build_app, run
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.options import parse_place, parse_settings
from skidway.client.cli.output import show_json, show_table

COMMANDS = [
    *(f"topic {name}" for name in ("create", "list", "describe", "alter", "delete", "move", "force-election")),
    *("topic promote", "mirror"),
    *(f"group {name}" for name in ("list", "describe", "seek", "delete")),
    *(f"user {name}" for name in ("create", "alter", "delete", "list")),
    *(f"permission {name}" for name in ("grant", "revoke", "list")),
    *("cluster status", "produce", "consume", "verify"),
]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command, capsys):
    assert run(build_app(), [*command.split(), "--help"]) == 0
    shown = capsys.readouterr().out
    assert shown.count(f"skidway {command}") >= 2
    assert "SKIDWAY_BOOTSTRAP" in shown


def test_the_first_page_of_help_imports_no_command():
    code = (
        "import sys; from skidway.client.cli.app import *; run(build_app(), ['--help']);"
        "sys.exit('skidway.client.cli.options' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    assert "produce" in result.stdout


@pytest.mark.parametrize(
    ("error", "code", "line"),
    [
        (UsageError("bad [red]x\x1b[0m\ny"), 2, "bad [red]x\\x1b[0m\\ny"),
        (CommandFailed("half done"), 1, "half done"),
        (SkidwayError("no broker"), 1, "no broker"),
        (OSError(errno.ENOENT, "No such file", "a.csv"), 1, "a.csv: No such file"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_a_failure_is_one_line_and_a_code(error, code, line, capsys):
    app = build_app()

    @app.command
    def fail():
        raise error

    assert run(app, ["fail"]) == code
    assert capsys.readouterr() == ("", f"skidway: {line}\n")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("topic crate", "create"),
        ("topic create", "skidway topic create --help"),
        ("topic create t --partitions many", "many"),
        ("topic create t --partitions 0", "--partitions is 0"),
        ("topic create t --config retention.ms=soon", "retention.ms: 'soon' is not a duration"),
        ("topic create t --config retention.ms", "KEY=VALUE"),
        ("topic create t --config retention.ms=", "KEY=VALUE"),
        ("topic move t 0 --to 1:2", "node ids"),
        ("topic create t --config flush.ms=1 --config flush.ms=2", "two values"),
        ("topic list --timeout soon", "--timeout: 'soon'"),
        ("topic alter t", "nothing to change"),
        ("topic alter t --config flush.ms=1 --reset flush.ms", "both"),
        ("topic force-election t 0", "--accept-data-loss"),
        ("group seek g t --to 01/02/2025", "2025-01-02 or 2025-02-01"),
        ("produce t --acks 2", "all"),
        ("produce t --key-field id", "--format"),
        ("produce t a.csv --key-separator =", "--format lines"),
        ("consume t --max -1", "--max"),
        ("consume t --from soon", "earliest, latest or an offset"),
        ("verify --rate 0", "--rate"),
        ("verify --config cleanup.policy=compact", "compacted"),
        ("produce t --formt csv", "unknown option --formt"),
    ],
)
def test_a_mistake_is_reported_before_any_broker_is_needed(words, cause, capsys, monkeypatch):
    monkeypatch.setenv("SKIDWAY_BOOTSTRAP", "not an address")
    assert run(build_app(), words.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


def test_settings_are_converted_to_the_brokers_units():
    typed = ["Retention.ms = 7d", "retention.bytes=1GiB", "flush.ms=250", "cleanup.policy=compact,delete"]
    assert list(parse_settings(typed).values()) == ["604800000", "1073741824", "250", "compact,delete"]
    assert set(parse_settings(["retention.ms=forever", "retention.bytes=-1"]).values()) == {"-1"}


def test_a_bare_number_is_an_offset():
    assert [parse_place(text) for text in ("Earliest", "1700000000", "1,500")] == ["earliest", 1700000000, 1500]
    assert parse_place("@1700000000") == datetime.fromisoformat("2023-11-14T22:13:20Z")


@pytest.mark.parametrize("terminal", [False, True])
def test_names_stay_text(terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    name = "[bold]a:smile:\x1b]0;x\x07\u202e\n" + "x" * 200
    show_table(("name", "n"), [(name, 5), ("日本", None)])
    _, first, second = capsys.readouterr().out.splitlines()
    assert first == "[bold]a:smile:\\x1b]0;x\\x07\\u202e\\n" + "x" * 200 + "  5"
    assert (second.split(), len(second)) == (["日本", "-"], len(first) - 2)
    show_json([name])
    shown = capsys.readouterr().out
    assert json.loads(shown) == [name]
    assert shown.replace("\n", "").isprintable()
