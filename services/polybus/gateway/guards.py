"""Keeps other sites out. There is no login, so a page on another origin must not be able to use the visitor's reach."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

POLICY = "; ".join(
    (
        "default-src 'none'",
        *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
        *(f"{kind} 'none'" for kind in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
        "require-trusted-types-for 'script'",  # the browser itself then refuses `innerHTML`
    )
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Server": "polybus",
    "X-Content-Type-Options": "nosniff",
}

_PORT = re.compile(r":[0-9]{1,5}\Z")


class Refusal(NamedTuple):
    reason: str
    status: int
    message: str


def refusal(path: str, headers: Mapping[str, str], hosts: Collection[str]) -> Refusal | None:
    """The port in `Host` is not checked, because a container or a tunnel changes it."""
    host = headers.get("Host", "").lower()
    if (name := _PORT.sub("", host)) not in hosts:  # a name that someone has pointed at this address
        return Refusal("host", 421, f"the host {name[:100]!a} is not in gateway.allowed_hosts")
    if headers.get("Origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
        return Refusal("origin", 403, "the request's Origin is not this gateway")
    # Images and frames come without an Origin. A link to the page may come from anywhere.
    if path != "/" and headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
        return Refusal("origin", 403, "the request comes from another site")
    if "Transfer-Encoding" in headers or headers.get("Content-Length", "0") != "0":
        return Refusal("body", 413, "the gateway is read-only, and takes no request body")
    return None
