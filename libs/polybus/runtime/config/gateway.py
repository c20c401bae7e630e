"""Settings of the gateway."""

from pydantic import Field

from polybus.runtime.config.section import Hosts, Section


class GatewaySettings(Section):
    host: str = Field("127.0.0.1", min_length=1, description="Where the page and the API listen. They have no login")
    port: int = Field(8080, ge=0, le=65535, description="0 takes a free port, which is logged")
    allowed_hosts: Hosts = Field(
        (), description="Names and addresses that a request's `Host` may have, besides `host` and the loopback ones"
    )
    max_browsers: int = Field(32, ge=1, le=1000, description="Open pages; one more is told to wait")
    max_connections: int = Field(256, ge=1, le=10_000, description="TCP connections, of pages and scripts together")
    max_request_bytes: int = Field(
        8192, ge=1024, le=2**16, description="The longest request line, header, or message from a page"
    )
    keep_history: bool = Field(
        True, description="Read tops and trades while no page is open too, so that charts open with the recent past"
    )
    refresh_secs: float = Field(0.2, ge=0.02, le=1, description="Changes are gathered for this long for each page")
    slow_client_secs: float = Field(
        10, ge=1, le=300, description="A page that is this far behind is cut off, and so is a connection this idle"
    )

    @property
    def hosts(self) -> frozenset[str]:
        """Every acceptable `Host`, without its port."""
        own = f"[{self.host}]" if ":" in self.host else self.host
        return frozenset(("localhost", "127.0.0.1", "[::1]", own.lower(), *self.allowed_hosts))
