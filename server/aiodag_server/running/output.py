"""`aiodag serve` writes its log, and a few words on how far it has got."""

import logging
import sys

from aiodag import logs


def say(message: str, level: str = "INFO") -> None:
    if logs.configured_format() == "json":
        message = logs.json_line(message, None, level=level, logger="aiodag.server")
    print(message, file=sys.stderr, flush=True)


def set_up_logging(ignored: type[Exception]) -> None:
    """If the target has set logging up itself, its level and its files stay."""
    logging.basicConfig()
    root = logging.getLogger()
    if (level := logs.configured_level()) != "WARNING":
        root.setLevel(level)
    for handler in [each for each in root.handlers if type(each) is logging.StreamHandler]:
        handler.setFormatter(logs.Formatter(logs.configured_format()))
        handler.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], ignored)))
