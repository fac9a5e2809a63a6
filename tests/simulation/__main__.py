"""Runs seeds: `python -m tests.simulation 0:5000`. Exits with 1 if any breaks a promise."""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import sys
import time
import traceback
from collections import Counter
from functools import partial

from tests.simulation.seeds import Run

_PROGRESS_EVERY = 100


def _seeds(text: str) -> range:
    first, colon, end = text.partition(":")
    if not first.isdecimal() or (colon and not (end.isdecimal() and int(end) > int(first))):
        raise argparse.ArgumentTypeError(f"{text!r} names no seeds: write one, such as 17, or FIRST:END, such as 0:500")
    return range(int(first), int(end) if colon else int(first) + 1)


def _play(options: argparse.Namespace, seed: int) -> tuple[Counter[str], str]:
    began, run, lines = time.process_time(), Run(seed), []
    if options.digest:
        run.cluster.trace_packets()
    try:
        run.play()
    except Exception as error:
        lines.append(
            f"seed {seed} FAILED at {run.cluster.now:.3f} s: {traceback.format_exc() if options.trace else error}"
        )
    totals = run.totals()
    totals.update({"failed seeds": len(lines), "CPU milliseconds": round((time.process_time() - began) * 1000)})
    if options.digest:
        lines.append(f"seed {seed} digest {run.digest()}")
    return totals, "\n".join(run.cluster.trace + lines if options.trace else lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("seeds", type=_seeds, help="one seed, or FIRST:END")
    parser.add_argument("--jobs", type=int, default=1, help="processes to use")
    parser.add_argument("--trace", action="store_true", help="print the faults, the elections and the nodes' logs")
    parser.add_argument("--digest", action="store_true", help="print a hash of every packet, log line and disk")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    gc.freeze()
    totals: Counter[str] = Counter()
    pool = multiprocessing.Pool(options.jobs) if options.jobs > 1 else None
    try:
        for counts, text in (pool.imap if pool else map)(partial(_play, options), options.seeds):
            totals.update(counts)
            if text:
                print(text, flush=True)
            if totals["seeds"] % _PROGRESS_EVERY == 0:
                print(f"{totals['seeds']} seeds run, {totals['failed seeds']} failed", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        print(f"interrupted: continue with {options.seeds[totals['seeds']]}:{options.seeds.stop}", file=sys.stderr)
    finally:
        if pool:
            pool.terminate()
    for name, count in sorted(totals.items()):
        print(f"{count:>12,} {name}")
    return int(totals["failed seeds"] > 0 or totals["seeds"] < len(options.seeds))


if __name__ == "__main__":
    sys.exit(main())
