"""A broker run by `skidway dev` or a test's `Cluster`. It never outlives its parent.

The one argument is its settings, as JSON. On stdout it says `started`, and then which brokers are live whenever that
changes while it is live itself. It stops when stdin closes.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import sys

from skidway.broker.commands.imports import quick_imports

with quick_imports():
    from skidway.broker.commands.process import run_broker
    from skidway.broker.commands.settings import resolve
    from skidway.broker.config import NodeError
    from skidway.broker.node.node import Node


def _attach(node: Node) -> None:
    loop = asyncio.get_running_loop()
    said = ""

    def say(line: str) -> None:
        nonlocal said
        if line != said:
            said = line
            with contextlib.suppress(OSError):  # The parent may not be reading, or may be gone.
                os.write(sys.stdout.fileno(), f"{line}\n".encode())

    def parent_gone() -> None:
        loop.remove_reader(sys.stdin.fileno())
        signal.raise_signal(signal.SIGTERM)

    os.set_blocking(sys.stdout.fileno(), False)
    say("started")
    node.on_image(lambda: say(" ".join(["live", *map(str, node.image.live_epochs)]) if node.is_ready else "started"))
    loop.add_reader(sys.stdin.fileno(), parent_gone)


if __name__ == "__main__":
    try:
        run_broker(resolve(json.loads(sys.argv[1])), _attach)
    except NodeError as error:
        sys.exit(f"skidway: {error}")
