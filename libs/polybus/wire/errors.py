"""The reply to a request that failed."""

from typing import Final

from msgspec import Struct

UNKNOWN_MARKET: Final = "unknown_market"
NOT_SUBSCRIBED: Final = "not_subscribed"
NOT_READY: Final = "not_ready"
OVER_LIMIT: Final = "over_limit"
BAD_REQUEST: Final = "bad_request"


class Failure(Struct, tag="error"):
    error: str
    code: str


class RequestError(Exception):
    """A refused request: raised by a service to send a `Failure`, and by the client on receiving one."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def failure(self) -> Failure:
        return Failure(str(self), self.code)
