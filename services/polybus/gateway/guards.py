"""What the gateway refuses, and the headers that confine its page."""

from collections.abc import Collection, Mapping

from polybus.runtime.service.http_guards import Rejection, foreign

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


def refusal(path: str, headers: Mapping[str, str], hosts: Collection[str]) -> Rejection | None:
    if found := foreign(path, headers, hosts.__contains__, "gateway.allowed_hosts"):
        return found
    if "Transfer-Encoding" in headers or headers.get("Content-Length", "0") != "0":
        return Rejection("body", 413, "the gateway is read-only, and takes no request body")
    return None
