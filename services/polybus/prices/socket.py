"""One connection to the price socket, from its login until it fails."""

import asyncio
import contextlib
import time

from websockets import ConnectionClosed, WebSocketException
from websockets.asyncio.client import ClientConnection, connect

from polybus.exchange.prices import LoggedIn, PriceKey, PriceSource, Refused
from polybus.prices.streams import PriceStreams
from polybus.runtime.service.http_client import USER_AGENT, socket_proxy

OPEN_SECS = 5.0
RETRY_REFUSED_SECS = 60.0
STEP_SECS = 0.1
"""Between requests, which keeps to half of the venue's limit."""


class _Dial(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """The credentials go to the configured address, and nowhere else."""
        return exc


async def listen(source: PriceSource, streams: PriceStreams) -> str:
    """Keeps the socket subscribed to what `streams` wants. Returns why it ended, in words that quote nothing sent."""
    try:
        async with _Dial(
            source.url,
            proxy=socket_proxy(source.url),
            open_timeout=OPEN_SECS,
            close_timeout=0.2,
            user_agent_header=USER_AGENT,
        ) as socket:
            reason = await _serve(socket, source, streams)
    except ConnectionClosed as error:
        reason = f"the price socket closed with code {error.rcvd.code if error.rcvd else 1006}"
    except (OSError, WebSocketException, ValueError, ImportError) as error:
        reason = f"cannot open the price socket: {str(error)[:200] or 'no answer'}"
    streams.disconnected(_wanted(source, streams), reason)
    return reason


def _wanted(source: PriceSource, streams: PriceStreams) -> set[PriceKey]:
    return {key for key in streams.prices if not source.obstacle(key)}


async def _serve(socket: ClientConnection, source: PriceSource, streams: PriceStreams) -> str:
    codec, logged_in = source.codec(), False
    subscribed: set[PriceKey] = set()
    refused: set[PriceKey] = set()
    asked_at = time.monotonic()
    await socket.send(codec.login())
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STEP_SECS):
                while True:
                    for event in codec.read(await socket.recv()):
                        if isinstance(event, LoggedIn):
                            logged_in = True
                            continue
                        streams.receive(event)
                        if isinstance(event, Refused):
                            if event.key is None:
                                return event.reason
                            refused.add(event.key)
        now, wanted = time.monotonic(), _wanted(source, streams)
        if not logged_in:
            if now - asked_at > OPEN_SECS:
                return "the price socket does not answer the login"
        elif key := min(subscribed - wanted, default=None):
            subscribed.remove(key)
            await socket.send(codec.unsubscribe(key))
        elif key := min(wanted - subscribed, default=None):
            subscribed.add(key)
            asked_at = now
            await socket.send(codec.subscribe(key))
        elif streams.is_stalled(subscribed - refused, now - asked_at):
            return "the price socket has gone silent"
        elif refused and now - asked_at > RETRY_REFUSED_SECS:
            subscribed, refused = subscribed - refused, set()
