"""The release that this broker runs, and which build of it."""

from importlib.metadata import version

from skidway.wire.kernel import COMPILED

VERSION = version("skidway")
IS_COMPILED = COMPILED
