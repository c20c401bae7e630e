"""An HTTP answer, apart from any server."""

from typing import Any, NamedTuple

import msgspec

RESET = 0
"""The status of a request that gets no answer, because its connection is reset."""


class Reply(NamedTuple):
    """What REST or Gamma answers."""

    status: int
    body: bytes
    content_type: str = "application/json"

    def json(self) -> Any:
        return msgspec.json.decode(self.body)


def ok(value: object) -> Reply:
    return Reply(200, msgspec.json.encode(value))


def error(status: int, message: str) -> Reply:
    return Reply(status, msgspec.json.encode({"error": message}))


def failure(status: int) -> Reply:
    """A failure as the venue's front door gives it: a 403 is an HTML page."""
    if status == 403:
        return Reply(403, b"<!DOCTYPE html><html><title>Access denied</title><h1>Blocked</h1></html>", "text/html")
    return error(status, "simulated failure")
