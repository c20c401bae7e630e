"""Follows several names, and tells which of them the cluster refused."""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from polybus.wire.catalogue import MAX_FOLLOWS, Following, FollowRequest
from polybus.wire.errors import BAD_REQUEST, OVER_LIMIT, UNKNOWN_MARKET, RequestError


def name_of(request: FollowRequest) -> str:
    return request.market or request.event or request.series or ""


@dataclass
class FollowBatch:
    """Its fields are right even after `send` has raised, so that the caller can report or withdraw what was taken."""

    followed: list[tuple[FollowRequest, Following]] = field(default_factory=list)
    missing: dict[str, RequestError] = field(default_factory=dict)
    """Names that nothing has, or whose markets have ended."""
    without_room: list[FollowRequest] = field(default_factory=list)

    async def send(
        self, requests: Sequence[FollowRequest], ask: Callable[[FollowRequest], Awaitable[Following]], *, skip: bool
    ) -> None:
        """Raises `over_limit` only after trying every name, with their total. Without `skip`, a missing one raises."""
        if len(requests) > MAX_FOLLOWS:
            raise RequestError(OVER_LIMIT, f"{len(requests)} names are more than the limit of {MAX_FOLLOWS} follows")
        batch, shortage = secrets.token_hex(6), None

        async def try_one(request: FollowRequest) -> None:
            nonlocal shortage
            # Once the room has run out, the cluster adds up what the requests of one batch lack.
            sent = replace(request, batch=batch) if shortage else request
            try:
                self.followed.append((request, await ask(sent)))
            except RequestError as error:
                if error.code == OVER_LIMIT:
                    self.without_room.append(request)
                    shortage = error
                elif skip and error.code in (UNKNOWN_MARKET, BAD_REQUEST):
                    self.missing[name_of(request)] = error
                else:
                    raise

        for request in requests:
            await try_one(request)
        if self.without_room and len(requests) > 1:
            # The first that was refused is not in the batch yet. Its refusal will now give the total of all.
            await try_one(self.without_room.pop(0))
        if self.without_room and shortage:
            raise shortage
