"""Log lines, as text or JSON, with the IDs of the request that they belong to."""

import logging
import traceback
from typing import Any

from pythonjsonlogger.json import JsonFormatter

from mmstitch.runtime.call import current_call
from mmstitch.runtime.telemetry.tracing import trace_id

_PACKAGES = ("mmstitch", "mmstitch_tokenizer", "mmstitch_encoder", "mmstitch_gateway")


class _RedactingFormatter(logging.Formatter):
    """Logs an exception's type and traceback, but not its message, which may quote a prompt."""

    def formatException(self, ei: Any) -> str:
        kind, _, frames = ei
        return "".join(["Traceback:\n", *traceback.format_tb(frames), kind.__qualname__])


class _TextLogFormatter(_RedactingFormatter):
    """A line of text that ends with the request's ID."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        request_id = getattr(record, "request_id", None)
        return f"{line} [{request_id}]" if request_id else line


class _JsonLogFormatter(_RedactingFormatter, JsonFormatter):
    """A JSON object on one line."""


def start_logging(component: str, level: str, form: str) -> None:
    """Log to stderr: our own messages from `level` up, and libraries' from warnings up."""
    handler = logging.StreamHandler()
    handler.addFilter(_add_ids)
    if form == "json":
        renamed = {"levelname": "level", "name": "logger", "exc_info": "exception"}
        handler.setFormatter(
            _JsonLogFormatter(
                ["levelname", "name", "message"],
                rename_fields=renamed,
                static_fields={"component": component},
                timestamp="time",
            )
        )
    else:
        handler.setFormatter(_TextLogFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level.upper())


def _add_ids(record: logging.LogRecord) -> bool:
    if call := current_call.get():
        record.request_id = call.id
    if trace := trace_id():
        record.trace_id = trace
    return True
