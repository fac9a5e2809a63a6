"""Kafka's wire protocol, in both directions.

`messages` has a generated module of dataclasses for each request, and `frames` turns them into bytes and back. One
class covers every version of its message: a field that a version lacks is not written, and is read as its default.
Record batches are never copied. Nothing is loaded before its first use.
"""
