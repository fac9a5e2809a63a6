"""What a file of results was measured with, so that runs of different things never meet in it unnoticed."""

import hashlib
import os
import platform
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from skidway.broker.version import IS_COMPILED
from tests.bench.session import ROOT


def _hardware():
    models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    processor = models[0].partition(": ")[2] if models else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores ({processor}), {memory:.0f} GiB of memory, Linux"


def _source_digest():
    digest = hashlib.sha256()
    for folder in ("broker", "client", "coordinator", "protos"):
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in (".py", ".pyx", ".pxd", ".pxi"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def empty(scale):
    versions = {name: version(name) for name in ("skidway", "grpcio", "confluent-kafka", "nats-py")}
    return {
        "versions": versions | {"python": platform.python_version()},
        "sources": [_source_digest()],
        "compiled": IS_COMPILED,
        "direct_port": True,
        "hardware": _hardware(),
        "scale": asdict(scale),
        "settings": {},
        "runs": {},
    }


def _conditions(results):
    scale = {name: value for name, value in results["scale"].items() if name != "runs"}
    return results["versions"] | {name: results[name] for name in ("compiled", "hardware")} | scale


def continued(old, new, mix):
    """The old results, ready for more runs under the conditions of the new. Raises ValueError if those differ."""
    then = _conditions(old)
    for name, value in _conditions(new).items():
        if then.get(name) != value:
            raise ValueError(f"its runs had {name} {then.get(name)}, and these would have {value}")
    sources = list(dict.fromkeys([*old["sources"], *new["sources"]]))
    if sources != old["sources"] and not mix:
        raise ValueError("Skidway's source has changed since its runs (--mix keeps them, and the report says so)")
    return old | {"sources": sources, "scale": new["scale"]}
