"""The broker's log, on stderr: for people on a terminal, and one JSON object a line otherwise."""

from __future__ import annotations

import logging
import sys

import structlog


def configure_logging(level: str, node_id: int) -> None:
    def add_node(_: object, __: str, event: structlog.typing.EventDict) -> structlog.typing.EventDict:
        event.setdefault("node", node_id)
        return event

    on_terminal = sys.stderr.isatty()
    shared: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if on_terminal else "iso", utc=not on_terminal),
        add_node,
        structlog.processors.format_exc_info,
    ]
    # Values go through repr or JSON, so that a name with a line break or an escape code in it stays text.
    renderer: structlog.typing.Processor = (
        structlog.dev.ConsoleRenderer(repr_native_str=True, exception_formatter=structlog.dev.plain_traceback)
        if on_terminal
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[*shared, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    libraries = logging.StreamHandler(sys.stderr)
    libraries.setFormatter(structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=shared))
    # gRPC warns of each stream that a stop cuts, and the nodes always have some open to each other.
    libraries.addFilter(lambda record: not str(record.msg).endswith("due to server stop."))
    # It also logs a traceback for each reply that was still being sent when its connection closed.
    libraries.addFilter(lambda record: not str(record.msg).startswith("ExecuteBatchError raised in core"))
    logging.basicConfig(handlers=[libraries], level=logging.WARNING, force=True)
