"""Importing the broker, which is most of the time that it takes to start."""

from __future__ import annotations

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    gc.disable()  # Imports make many objects and no garbage.
    try:
        if "rich" not in sys.modules:
            # structlog loads rich if it can, for a style of traceback that the broker does not use.
            sys.modules["rich"] = None  # type: ignore[assignment]
            try:
                importlib.import_module("structlog")
            finally:
                del sys.modules["rich"]
        yield
        gc.freeze()
    finally:
        gc.enable()
