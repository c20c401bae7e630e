"""Structured logs: a constant message, with its particulars as fields."""

import json
import logging
import re
import sys
import time
from datetime import UTC, datetime

QUIET_SECS = 30.0
"""A warning that has not recurred for this long is logged as if it were new."""
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")
_secrets: dict[str, re.Pattern[str]] = {}


def add_secret(secret: str) -> None:
    """From now on, `redact` hides it, in upper or lower case."""
    _secrets[secret] = re.compile(re.escape(secret), re.IGNORECASE)


def redact(text: str) -> str:
    """Hide the user and password of any URL in `text`, and the secrets that were added."""
    for pattern in list(_secrets.values()):
        text = pattern.sub("***", text)
    return _CREDENTIALS.sub("***@", text)


class Log:
    def __init__(self, name: str) -> None:
        self._logger = logging.getLogger(name)
        self._times: dict[str, tuple[int, float]] = {}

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
        now = time.monotonic()
        times, last_at = self._times.get(message, (0, now))
        times = times + 1 if now - last_at < QUIET_SECS else 1
        self._times[message] = times, now
        if times <= 10 or times & (times - 1) == 0 or times % 4096 == 0:
            self.warning(message, **fields, times=times)

    def reset(self, message: str) -> None:
        """What `sparingly` warned of is over, so its next occurrence is news."""
        self._times.pop(message, None)


class _Formatter(logging.Formatter):
    def __init__(self, service: str, as_json: bool) -> None:
        super().__init__()
        self._service, self._as_json = service, as_json

    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            head = {"time": at, "level": level, "service": self._service, "message": message}
            return redact(json.dumps(head | fields | head, default=str))
        # JSON's escapes keep the venue's text from driving a terminal.
        shown = (f"{name}={json.dumps(value, default=str)}" for name, value in fields.items())
        return redact(" ".join([at[11:23], level, f"{self._service}:", json.dumps(message)[1:-1], *shown]))


def configure(service: str, level: str, form: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(service, form == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("polybus").setLevel(level.upper())
