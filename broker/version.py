"""The release that this broker runs, and which build of it."""

from importlib.metadata import version

from skidway.wire import records

VERSION = version("skidway")
IS_COMPILED = not records.__file__.endswith(".py")
