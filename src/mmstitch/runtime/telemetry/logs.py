"""Log lines, as text or JSON, with the IDs of the request that they belong to."""

import logging
import traceback
from typing import Any

from pythonjsonlogger.json import JsonFormatter

from mmstitch.runtime.call import current_call
from mmstitch.runtime.telemetry.tracing import trace_id

_PACKAGES = ("mmstitch", "mmstitch_tokenizer", "mmstitch_encoder", "mmstitch_gateway")


class _Discreet(logging.Formatter):
    def formatException(self, ei: Any) -> str:
        """Where it was raised, and its type. Its message may quote a prompt."""
        return "".join(["Traceback:\n", *traceback.format_tb(ei[2]), ei[0].__qualname__])


class _Text(_Discreet):
    def formatMessage(self, record: logging.LogRecord) -> str:
        request = getattr(record, "request_id", None)
        return super().formatMessage(record) + (f" [{request}]" if request else "")


class _Json(_Discreet, JsonFormatter):
    pass


def start_logging(component: str, level: str, form: str) -> None:
    """`level` is for our own messages. Libraries speak up from warnings on."""
    handler = logging.StreamHandler()
    handler.addFilter(_add_ids)
    if form == "json":
        renamed = {"levelname": "level", "name": "logger", "exc_info": "exception"}
        handler.setFormatter(
            _Json(
                ["levelname", "name", "message"],
                rename_fields=renamed,
                static_fields={"component": component},
                timestamp="time",
            )
        )
    else:
        handler.setFormatter(_Text("%(asctime)s %(levelname)s %(message)s"))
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
