"""Reads what transformers only logs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler


@contextmanager
def captured_warnings(logger_name: str) -> Iterator[list[logging.LogRecord]]:
    logger, log = logging.getLogger(logger_name), BufferingHandler(100_000)
    level = logger.level
    logger.addHandler(log)
    logger.setLevel(logging.WARNING)
    try:
        yield log.buffer
    finally:
        logger.setLevel(level)
        logger.removeHandler(log)
