"""Programs written against a release keep working. `public_surface.txt` lists what they may use.

Add a line when something becomes public. Never remove or change one, except to give a required argument a default.
`docs/development.md` names the other guards.
"""

import ast
import importlib
import inspect
import pkgutil
import typing
from collections.abc import Sequence
from pathlib import Path

from cyclopts import Parameter
from google.protobuf import descriptor_pb2

import skidway.broker.testing
import skidway.client
import skidway.v1
from skidway.broker.commands import settings
from skidway.broker.commands.main import build_command
from skidway.broker.testing import _plugin
from skidway.coordinator.metadata import topic_settings

RECORDED = Path(__file__).with_name("public_surface.txt")
RELEASED_PROTOS = Path(__file__).parents[1] / "released_api.binpb"
PROTOCOLS = ("__enter__", "__aenter__", "__iter__", "__aiter__", "__next__", "__anext__", "__await__")


def parameters(owner, function):
    """Each argument, with its position if it can be passed by one, and its default."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            place = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{position}:"
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{owner}({place}{parameter.name}{default})"


def attributes(kind):
    """Those of its instances that the class lacks: declared in its body, or set by its `__init__`."""
    yield from inspect.get_annotations(kind)
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def python_names(module):
    for name in module.__all__:
        kind, owner = getattr(module, name), f"{module.__name__}.{name}"
        yield " < ".join([owner, *(base.__name__ for base in kind.__bases__ if issubclass(kind, Exception))])
        yield from (f"{owner}.{attribute}" for attribute in attributes(kind) if not attribute.startswith("_"))
        if issubclass(kind, Exception):
            continue
        if issubclass(kind, tuple):
            yield f"{owner} = ({', '.join(kind._fields)})"
        if name.endswith(("Admin", "Producer", "Consumer", "Queue", "Worker", "Security", "Cluster")):
            yield from parameters(owner, kind)
        for member, value in inspect.getmembers(kind):
            if (member in PROTOCOLS or not member.startswith("_")) and value is not getattr(tuple, member, object()):
                yield f"{owner}.{member}"
                if inspect.isfunction(value):
                    yield from parameters(f"{owner}.{member}", value)


def choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    return [choice for inner in typing.get_args(hint) for choice in choices(inner)]


def commands(app, path):
    if app.default_command is not None:
        for argument in app.assemble_argument_collection(default_parameter=Parameter(negative=())):
            names = [name for name in argument.names if not name.endswith("*")]
            yield from (f"{path} {name}" for name in names)
            yield from (f"{path} {name}={choice}" for name in names for choice in choices(argument.hint))
            yield from (f"variable {variable}" for variable in argument.parameter.env_var or ())
            if argument.index is not None:
                yield f"{path} {argument.index}:{names[0]}"
    for name in app:
        if not name.startswith("-"):
            yield f"{path} {name}"
            yield from commands(app[name], f"{path} {name}")


def broker_settings():
    class Environment(dict):
        """Answers with the variable's own name."""

        def get(self, variable, default):
            return variable

    yield from (f"broker setting {name}" for name in settings.NAMES)
    yield from (f"variable {variable}" for variable in settings.from_environment(Environment()).values())


def surface():
    found = [
        *python_names(skidway.client),
        *python_names(skidway.broker.testing),
        *commands(build_command(), "skidway"),
        *broker_settings(),
        *(f"topic setting {name}" for name in topic_settings.SETTINGS),
        *(f"fixture {name}" for name in vars(_plugin) if name.startswith("skidway_")),
    ]
    # The asyncio twins are held to their blocking ones by another test.
    return sorted({line for line in found if not (line.startswith("skidway.client.Async") and "(" in line)})


def test_nothing_public_has_gone_or_changed():
    assert sorted(set(RECORDED.read_text().splitlines()) - set(surface())) == []


def test_nothing_has_become_public_unrecorded():
    assert sorted(set(surface()) - set(RECORDED.read_text().splitlines())) == []


def proto_names(proto):
    """The name of a file's descriptor and of all within it: messages, fields, enums, values, services and calls."""
    yield proto.name
    for _, value in proto.ListFields():
        for part in value if isinstance(value, Sequence) else ():
            if hasattr(part, "name"):
                yield from (f"{proto.name} {name}" for name in proto_names(part))


def test_buf_breaking_compares_with_every_public_proto_name():
    released = descriptor_pb2.FileDescriptorSet.FromString(RELEASED_PROTOS.read_bytes())
    present = [
        descriptor_pb2.FileDescriptorProto.FromString(importlib.import_module(module.name).DESCRIPTOR.serialized_pb)
        for module in pkgutil.iter_modules(skidway.v1.__path__, "skidway.v1.")
        if module.name.endswith("_pb2")
    ]
    names = {name for file in present for name in proto_names(file)}
    assert "skidway/v1/broker.proto ProduceRequest topic" in names
    assert sorted(names.difference(*map(proto_names, released.file))) == [], "run make record-api"
