"""Programs written against a release keep working. `public_surface.txt` lists what they may use.

Add a line when something becomes public, and never remove or change one. `buf breaking` guards the gRPC API.
"""

import inspect
from pathlib import Path

from cyclopts import Parameter

import skidway.broker.testing
import skidway.client
from skidway.broker.commands.main import build_command

RECORDED = Path(__file__).with_name("public_surface.txt")


def parameters(owner, function):
    """Each argument, with its position if it can be passed by one, and its default."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            place = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{position}:"
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{owner}({place}{parameter.name}{default})"


def python_names(module):
    for name in module.__all__:
        kind, owner = getattr(module, name), f"{module.__name__}.{name}"
        yield " < ".join([owner, *(base.__name__ for base in kind.__bases__ if issubclass(kind, Exception))])
        if issubclass(kind, Exception):
            continue
        if name.endswith(("Admin", "Producer", "Consumer", "Security", "Cluster")):
            yield from parameters(owner, kind)
        for member, value in inspect.getmembers(kind):
            if not member.startswith("_") and value is not getattr(tuple, member, object()):
                yield f"{owner}.{member}"
                if inspect.isfunction(value):
                    yield from parameters(f"{owner}.{member}", value)


def commands(app, path):
    if app.default_command is not None:
        for argument in app.assemble_argument_collection(default_parameter=Parameter(negative=())):
            yield from (f"{path} {name}" for name in argument.names if not name.endswith("*"))
    for name in app:
        if not name.startswith("-"):
            yield f"{path} {name}"
            yield from commands(app[name], f"{path} {name}")


def surface():
    found = [
        *python_names(skidway.client),
        *python_names(skidway.broker.testing),
        *commands(build_command(), "skidway"),
    ]
    # The asyncio twins are held to their blocking ones by another test.
    return sorted({line for line in found if not (line.startswith("skidway.client.Async") and "(" in line)})


def test_nothing_public_has_gone_or_changed():
    assert sorted(set(RECORDED.read_text().splitlines()) - set(surface())) == []


def test_nothing_has_become_public_unrecorded():
    assert sorted(set(surface()) - set(RECORDED.read_text().splitlines())) == []
