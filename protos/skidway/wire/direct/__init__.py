"""The direct port, as both of its ends speak it. docs/direct-port.md describes it."""
