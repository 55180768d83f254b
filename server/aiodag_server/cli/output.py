"""What `aiodag serve` writes: its log, and a few words on how far it has got."""

import logging
import sys

from aiodag import logs


def say(message: str, level: str = "INFO") -> None:
    if logs.configured_format() == "json":
        message = logs.json_line(message, None, level=level, logger="aiodag.server")
    print(message, file=sys.stderr, flush=True)


def set_up_logging(ignored: type[Exception]) -> None:
    """A target's own `basicConfig` keeps its level and, unless JSON was asked for, its handler."""
    handler = logging.StreamHandler()
    handler.setFormatter(logs.Formatter(log_format := logs.configured_format()))
    handler.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], ignored)))
    logging.basicConfig(handlers=[handler], force=log_format == "json")
