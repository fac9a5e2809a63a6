import json
import re
import shlex

from tests.integration.groups.stubs import eventually
from tests.interop.programs import ROOT, run, running


def documented_commands():
    page = (ROOT / "docs" / "grpc.md").read_text().replace("\\\n", "")
    return re.findall(r"^\$ (grpcurl .*)\n((?:\{.*\n)+)", page, re.MULTILINE), page.count("$ grpcurl")


def messages(text):
    """grpcurl prints each message indented, so that only its last line is a bare brace."""
    return [json.loads(message) for message in re.findall(r"^\{$.*?^\}$", text, re.MULTILINE | re.DOTALL)]


def cut_like(actual, shown):
    if isinstance(actual, dict) and shown:
        return {key: cut_like(actual.get(key), value) for key, value in shown.items()}
    if isinstance(actual, list):
        return [cut_like(*pair) for pair in zip(actual, shown, strict=True)]
    return actual


def watch(command, count):
    with running(*command) as program:
        eventually(lambda: program.lines.count("}") >= count)
        return "\n".join(program.lines)


def test_the_commands_on_the_page_print_what_it_shows(cluster):
    commands, count = documented_commands()
    assert len(commands) == count > 0
    for index, (line, output) in enumerate(commands):
        command = shlex.split(line.replace("127.0.0.1:7400", cluster.nodes[index % 3 + 1].address))
        shown = [json.loads(message) for message in output.splitlines()]
        printed = watch(command, len(shown)) if line.endswith("/Subscribe") else run(*command)
        assert cut_like(messages(printed), shown) == shown, line
