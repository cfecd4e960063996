"""One log format for every process: text, or a JSON object on each line."""

import json
import logging
import os
import sys
import threading
from datetime import UTC, datetime
from types import TracebackType
from typing import Any, Protocol

logger = logging.getLogger(__name__)


class LogSettings(Protocol):
    """A Config, which this module is imported too early to name."""

    @property
    def log_format(self) -> str: ...

    @property
    def version(self) -> str: ...


def configure_logging(config: LogSettings | None = None) -> None:
    """Call it before gRPC or transformers is imported: both read their level only once.

    Call it again once the configuration is known, and before Ray is imported.
    """
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("splitserve").setLevel(logging.INFO)
    if config and config.log_format == "json":
        for handler in logging.getLogger().handlers:
            handler.setFormatter(_JsonFormatter(config.version))
        # Ray relays its actors' lines. It would put a prefix on each, and fold those alike.
        os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")
        os.environ.setdefault("RAY_DEDUP_LOGS", "0")
        logging.captureWarnings(True)
        sys.excepthook = _log_uncaught
        threading.excepthook = lambda e: _log_uncaught(e.exc_type, e.exc_value, e.exc_traceback)


def fields(**values: object) -> dict[str, object]:
    """As a log call's `extra`, it adds keys to the JSON object."""
    return {"fields": values}


class _JsonFormatter(logging.Formatter):
    def __init__(self, config_version: str) -> None:
        super().__init__()
        self._config_version = config_version

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "config_version": self._config_version,
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def _log_uncaught(
    kind: type[BaseException], error: BaseException | None, traceback: TracebackType | None
) -> None:
    if kind is not SystemExit:  # which is how a thread may end in silence
        logger.critical("uncaught %s", kind.__name__, exc_info=(kind, error or kind(), traceback))
