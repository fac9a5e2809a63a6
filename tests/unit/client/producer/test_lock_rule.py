"""Python runs signal handlers and finalizers at calls, loops and new containers. The producer's locks cover none."""

import ast
from pathlib import Path

from skidway.client import _producer

INTERRUPTIBLE = (ast.Call, ast.For, ast.While, ast.With, ast.Await, ast.comprehension, ast.List, ast.Dict, ast.Set)


def test_nothing_under_a_lock_can_be_interrupted():
    nodes = [
        node for path in Path(_producer.__file__).parent.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))
    ]
    locked = [n for n in nodes if isinstance(n, ast.Try) and "_lock.token" in "".join(map(ast.unparse, n.finalbody))]
    inside = [node for section in locked for statement in section.body for node in ast.walk(statement)]
    assert locked and [ast.unparse(node) for node in inside if isinstance(node, INTERRUPTIBLE)] == []
