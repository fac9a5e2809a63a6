"""`skidway backup` and `skidway restore`. Records move in whole batches, at their offsets.

A `place` is a folder or an S3 prefix, and `archive` is the format of what lies there. `backup` reads a cluster as a
mirror does, and hands the batches to `objects`. `restore` writes them to mirrored topics, which it then promotes;
`selection` decides what it restores. `check` reads everything.
"""
