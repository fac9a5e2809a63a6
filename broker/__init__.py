"""The broker. Private: it is run through the `skidway` command or the pytest fixtures."""
