"""Keeps other sites away from our HTTP ports. They have no login, so a page must not use its visitor's reach."""

import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Middleware

_PORT = re.compile(r":[0-9]{1,5}\Z")
_NOT_IN_PUBLIC_DNS = re.compile(r"[a-z0-9_-]*|[0-9.]+|\[[0-9a-f:.]+\]")
"""An address, or a name without dots such as a container's. Another site cannot point one of those at us."""


class Rejection(NamedTuple):
    reason: str
    status: int
    message: str


def foreign(path: str, headers: Mapping[str, str], is_ours: Callable[[str], bool], setting: str) -> Rejection | None:
    """The port in `Host` is not checked, because a container or a tunnel changes it."""
    host = headers.get("Host", "").lower()
    if not is_ours(name := _PORT.sub("", host)):  # a name that someone has pointed at this address
        return Rejection("host", 421, f"the host {name[:100]!a} is not in {setting}")
    if headers.get("Origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
        return Rejection("origin", 403, "the request's Origin is another site")
    # Images and frames come without an Origin. A link to the page may come from anywhere.
    if path != "/" and headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
        return Rejection("origin", 403, "the request comes from another site")
    return None


def refuse_foreign(allowed_hosts: Collection[str], setting: str, prefix: str = "/") -> Middleware:
    """Guards the routes under `prefix` of a port that programs use, which reach it by any of its addresses."""

    def is_ours(name: str) -> bool:
        return name in allowed_hosts or _NOT_IN_PUBLIC_DNS.fullmatch(name) is not None

    @web.middleware
    async def guard(
        request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        if request.path.startswith(prefix) and (refusal := foreign(request.path, request.headers, is_ours, setting)):
            return web.Response(status=refusal.status, text=f"{refusal.message}\n")
        return await handler(request)

    return guard
