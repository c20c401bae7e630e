"""Structured logs: a constant message, with its particulars as fields."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

from polybus.runtime.config.settings import LogSettings

_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")


def redact(text: str) -> str:
    """Hide the user and password of any URL in `text`."""
    return _CREDENTIALS.sub("***@", text)


class Log:
    def __init__(self, name: str) -> None:
        self._logger = logging.getLogger(name)
        self._times: dict[str, int] = {}

    def debug(self, message: str, /, **fields: object) -> None:
        self._logger.debug(message, extra={"fields": fields})

    def info(self, message: str, /, **fields: object) -> None:
        self._logger.info(message, extra={"fields": fields})

    def warning(self, message: str, /, **fields: object) -> None:
        self._logger.warning(message, extra={"fields": fields})

    def error(self, message: str, /, **fields: object) -> None:
        self._logger.error(message, extra={"fields": fields})

    def exception(self, message: str, /, **fields: object) -> None:
        self._logger.exception(message, extra={"fields": fields})

    def sparingly(self, message: str, /, **fields: object) -> None:
        """Warn of something that can recur by the thousand: the first ten times, then ever more rarely."""
        times = self._times[message] = self._times.get(message, 0) + 1
        if times <= 10 or times & (times - 1) == 0 or times % 4096 == 0:
            self.warning(message, **fields, times=times)


class _Formatter(logging.Formatter):
    def __init__(self, service: str, as_json: bool) -> None:
        super().__init__()
        self._service, self._as_json = service, as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            head = {"time": time, "level": level, "service": self._service, "message": message}
            return redact(json.dumps(head | fields | head, default=str))
        # JSON's escapes keep the venue's text from driving a terminal.
        shown = (f"{name}={json.dumps(value, default=str)}" for name, value in fields.items())
        return redact(" ".join([time[11:23], level, f"{self._service}:", json.dumps(message)[1:-1], *shown]))


def configure(service: str, settings: LogSettings) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(service, settings.format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("polybus").setLevel(settings.level.upper())
