"""Copies topics into a cluster at their original offsets. All of it runs on the I/O thread.

`writer` puts batches into mirrored topics, wherever they come from. `mirror` is `skidway mirror`: it follows the topics
of a `source`, and runs a `copier` for their records and `commits` for their groups. The sources are `skidway_source`
and the package `kafka`. Records move in whole batches, and are never decoded.
"""
