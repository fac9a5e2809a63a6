"""Errors of the command line. Each is shown as one line that names the cause and the remedy."""


class UsageError(Exception):
    """What the user typed or supplied cannot be used. The exit code is 2."""


class CommandFailed(Exception):
    """A command was understood but could not finish its work. The exit code is 1."""
