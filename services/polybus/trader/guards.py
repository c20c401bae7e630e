"""What must hold of the cluster before a real order is sent."""

import asyncio
import ssl
from urllib.parse import urlsplit, urlunsplit

from nats.aio.client import Client
from nats.errors import Error as NatsError
from redis import AuthenticationError, ResponseError
from redis.asyncio import Redis

from polybus.registry import connect_redis
from polybus.runtime.config import Settings
from polybus.runtime.log import redact
from polybus.runtime.messages.reports import Report

REPORT_SECS = 5
"""A member that has not reported for this long is gone."""
STRANGER_SECS = 60
"""How long the books and records of another venue's member may outlast it."""
NEEDED = ("discovery", "ingestor")
SYNCED = {"appendonly": "yes", "appendfsync": "always"}


class VenueAgreement:
    """Whether the prices come from the venue that orders go to. A book's `source` alone does not prove that."""

    def __init__(self, venue: str) -> None:
        self._venue = venue
        self._heard: dict[str, float] = {}
        self._stranger: tuple[float, str] | None = None

    def hear(self, report: Report, now: float) -> None:
        if report.service not in NEEDED:
            return
        if report.venue == self._venue:
            self._heard[report.service] = now
        else:
            theirs = report.venue or "hosts that it does not report"
            self._stranger = now, f"{report.member} uses {theirs}, and the trader {self._venue}"

    def refusal(self, now: float) -> str | None:
        if self._stranger and now - self._stranger[0] < STRANGER_SECS:
            return self._stranger[1]
        silent = [name for name in NEEDED if name not in self._heard or now - self._heard[name] > REPORT_SECS]
        return f"no {silent[0]} has reported which venue it uses" if silent else None


async def nats_fault(settings: Settings) -> str | None:
    """Raises ConnectionError if no server answers."""
    tls = settings.nats_options("")
    anonymous = {"tls": ssl.create_default_context(cafile=settings.nats.tls_ca_file)} if "tls" in tls else {}
    refused = False

    async def note(error: Exception) -> None:
        nonlocal refused
        refused |= "authorization" in str(error).lower() or isinstance(error, ssl.SSLError)

    for url in settings.nats_url:
        connection = Client()
        try:
            async with asyncio.timeout(5):
                await connection.connect(
                    _without_login(url),
                    error_cb=note,
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    **anonymous,  # type: ignore[arg-type]
                )
        except (NatsError, OSError) as error:
            await note(error)
        else:
            await connection.close()
            return f"NATS at {redact(url)} takes anonymous connections, so anyone who reaches it could place orders"
    if not refused:
        raise ConnectionError("no NATS server answers")
    return None


async def redis_fault(settings: Settings, redis: Redis) -> str | None:
    """Raises what Redis raises if it does not answer."""
    try:
        found = {name: (await redis.config_get(name)).get(name) for name in SYNCED}
    except ResponseError as error:
        return f"Redis does not say whether it syncs its writes to disk: {error}"
    if found != SYNCED:
        return "Redis needs `appendonly yes` and `appendfsync always`, or a crash could lose an order that was sent"
    try:
        async with connect_redis(
            settings.model_copy(update={"redis_url": _without_login(settings.redis_url)})
        ) as other:
            await other.ping()
    except AuthenticationError:
        return None
    return "Redis needs a password, or any process that reaches it could write the journal"


def _without_login(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme == "unix":
        return f"unix://{parts.path}"
    query = "&".join(each for each in parts.query.split("&") if not each.startswith(("password=", "username=")))
    return urlunsplit(parts._replace(netloc=parts.netloc.rpartition("@")[2], query=query))
