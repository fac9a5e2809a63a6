"""Skidway: a partitioned, replicated message log. The Python API is `skidway.client`."""
