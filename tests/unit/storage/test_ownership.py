"""`LogState` is changed only by its own methods, so whoever adds to it has one file to read."""

import ast
import dataclasses
from pathlib import Path

import pytest

from skidway.broker.storage import state
from skidway.broker.storage.state import LogState

FIELDS = {field.name for field in dataclasses.fields(LogState)} - {"name"}
QUERIES = {"agrees", "span_at", "end_of", "check", "retriable_offsets", "append_time", "latest"}
OWNER = Path(state.__file__)


def is_field(node):
    while isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store | ast.Del):
        node = node.value
    return isinstance(node, ast.Attribute) and node.attr in FIELDS and ast.unparse(node.value).endswith("state")


def changes(source):
    for node in ast.walk(ast.parse(source)):
        assigned = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del) and is_field(node)
        method = node.func if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None
        if assigned or (method and is_field(method.value) and method.attr not in QUERIES):
            yield ast.unparse(node)


@pytest.mark.parametrize(
    "source", ["state.cuts += 1", "del log.state.segments[1:]", "self._state.producers.expire(0)", "state.damage = []"]
)
def test_a_change_is_recognised(source):
    assert list(changes(source))


def test_no_other_module_changes_the_state():
    others = [path for path in OWNER.parent.parent.rglob("*.py") if path != OWNER]
    assert {path.name: found for path in others if (found := list(changes(path.read_text())))} == {}
