"""The commands that run brokers, and the root of the `skidway` command."""
