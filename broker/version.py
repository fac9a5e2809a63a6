"""The release that this broker runs."""

from importlib.metadata import version

VERSION = version("skidway")
