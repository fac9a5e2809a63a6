"""One list of ordinary and wrong requests, for an empty broker of either kind that creates topics on first use.

Each `script_PART.py` beside this file is a part. Its `run` yields named results, and it keeps to topics and groups of
its own. `answers/PART.json` holds what Apache Kafka replies: `python -m tests.interop.kafka.record PART` writes it, and
the interop tests check it. The integration tests check that Skidway replies the same, but for the part's `DIFFERENCES`,
which give Skidway's answer where it is meant to differ. docs/kafka.md gives the reason for each.
"""

import json
from importlib import import_module
from pathlib import Path

from tests.integration.kafka.wire import Wire

_HERE = Path(__file__).parent

PARTS = {
    path.stem.removeprefix("script_"): import_module(f"tests.integration.kafka.{path.stem}")
    for path in sorted(_HERE.glob("script_*.py"))
}
SECURED_PARTS = ["access"]
"""Skidway answers these only with --auth. Kafka answers every part with `KAFKA_SETTINGS`."""
KAFKA_SETTINGS = {
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:ANONYMOUS",
}
DIFFERENCES = {name: answer for part in PARTS.values() for name, answer in part.DIFFERENCES.items()}


def answers_file(part):
    return _HERE / "answers" / f"{part}.json"


def kafkas_answers(parts=PARTS):
    return {name: answer for part in parts for name, answer in json.loads(answers_file(part).read_text()).items()}


def skidways_answers(parts):
    return {name: DIFFERENCES.get(name, answer) for name, answer in kafkas_answers(parts).items()}


def run(address, parts=PARTS, connect=Wire):
    answers = {}
    for part in parts:
        with connect(address) as wire:
            for name, answer in PARTS[part].run(wire, address):
                assert name not in answers
                answers[name] = json.loads(json.dumps(answer, default=lambda data: data.decode()))
    return answers
