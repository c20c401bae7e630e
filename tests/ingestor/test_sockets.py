"""Both WebSocket libraries, against the served simulator."""

import asyncio
import os
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import websockets

from polybus.exchange import stream
from polybus.ingestor.sockets import WebSockets
from polybus.runtime.service.http_client import http_session
from polybus.sim import SimSettings
from polybus.sim.server import serve
from tests.simulation.world import EXCHANGE
from tests.support.servers import free_port
from tests.support.settings import make_settings, venue_urls
from tests.support.waiting import until

pytestmark = pytest.mark.parametrize("library", ["picows", "websockets"])
codec = EXCHANGE.codec()


class Leg:
    def __init__(self, library, urls, tokens=(), max_frame_bytes=EXCHANGE.limits.max_frame_bytes):
        self.heard, self.close, self.tokens, self.errors = [], None, tokens, []
        self.settings = make_settings({"connection_pool.library": library, **urls})
        self.sockets = WebSockets(self.settings, max_frame_bytes, self, lambda work: work())
        self.sockets.listener = self
        self.sockets.dial(1)

    def spawn(self, work):
        return asyncio.create_task(work)

    def fail(self):
        self.errors.append(sys.exception())

    def opened(self, number):
        self.sockets.send(1, codec.subscribe(self.tokens, first=True))

    def frames(self, number, frames):
        self.heard += frames

    def closed(self, number, code, reason):
        self.close = code, reason
        self.sockets.close(1)

    def flush(self): ...


@pytest.fixture
async def sim():
    async with serve(SimSettings(markets=12, rate=0, series=(), quirks=False, neg_risk_events=0), port=0) as sim:
        tokens = [token for market in sim.venue.markets.values() for token in market.tokens]
        yield SimpleNamespace(venue=sim.venue, tokens=tokens, settings_urls=venue_urls(f"{sim.host}:{sim.port}"))


@pytest.mark.parametrize(("fault", "code"), [("cut", 1006), ("slow_consumer", 1013)])
async def test_a_close_is_reported_with_its_code(sim, library, fault, code):
    leg = Leg(library, sim.settings_urls, sim.tokens)
    await until(lambda: leg.heard)
    sim.venue.inject(fault)
    assert (await until(lambda: leg.close))[0] == code


@pytest.mark.parametrize(
    ("body", "close"), [(b"", (1005, "")), (b"\x03\xe8", (1000, "")), (b"\x03\xe8hi", (1000, "hi"))]
)
async def test_a_close_may_lack_its_reason_or_its_code(library, body, close):
    async def hang_up(socket):
        await socket.recv()
        await socket.send(["in ", "parts"])
        socket.transport.write(bytes([0x88, len(body)]) + body)
        socket.transport.close()

    async with websockets.serve(hang_up, "127.0.0.1", 0) as server:
        leg = Leg(library, venue_urls(f"127.0.0.1:{server.sockets[0].getsockname()[1]}"))
        assert await until(lambda: leg.close) == close
    assert leg.heard == [b"in parts"]


async def test_a_refused_handshake_is_reported_with_its_status(sim, library):
    sim.venue.inject("refuse", status=429)
    leg = Leg(library, sim.settings_urls)
    assert "429" in (await until(lambda: leg.close))[1]


async def test_an_opening_array_of_5_mib_is_read_and_a_frame_past_the_limit_is_not(sim, library):
    sim.venue.inject("huge_book")
    leg, limited = Leg(library, sim.settings_urls, sim.tokens), Leg(library, sim.settings_urls, sim.tokens, 2**20)
    await until(lambda: leg.heard and limited.close)
    assert len(leg.heard[0]) > 5 * 2**20 and not limited.heard
    assert [event.kind for event in codec.split(leg.heard[0])] == [stream.OPENING] * 24
    leg.sockets.close(1)


async def test_the_socket_and_http_both_go_through_https_proxy(library, monkeypatch):
    asked = []

    async def refuse(reader, writer):
        asked.append((await reader.readline()).decode().split()[:2])
        writer.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1") as proxy:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        urls = {key: url.replace("://", "s://") for key, url in venue_urls("127.0.0.1:9").items()}
        leg = Leg(library, urls)
        await until(lambda: leg.close)
        async with http_session() as http:
            with pytest.raises(Exception, match="403"):
                await EXCHANGE.books(leg.settings, http, ["1"])
    assert asked == [["CONNECT", "127.0.0.1:9"]] * 2


@pytest.mark.parametrize("named", ["127.0.0.1", "example.test, 127.0.0.1:{port}", "*"])
async def test_a_venue_that_no_proxy_names_is_dialled_directly(sim, library, monkeypatch, named):
    port = urlsplit(sim.settings_urls["exchange_config.connections.ws_url"]).port
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", named.format(port=port))
    leg = Leg(library, sim.settings_urls, sim.tokens)
    await until(lambda: leg.close or sim.venue.connections)
    assert not leg.close


async def test_rest_gives_each_book_that_exists(sim, library):
    market = next(iter(sim.venue.markets.values()))
    async with http_session() as http:
        books = await EXCHANGE.books(make_settings(sim.settings_urls), http, [*market.tokens, "404"])
    times = {token: EXCHANGE.codec().book(raw).ms for token, raw in books.items()}
    assert times == dict.fromkeys(market.tokens, sim.venue.truth(market.id).ms)


async def test_an_error_in_handling_frames_fails_the_service_and_closes_the_leg(sim, library):
    leg = Leg(library, sim.settings_urls, sim.tokens)
    leg.frames = lambda number, frames: 1 / 0
    assert await until(lambda: leg.close) == (1006, "its frames could not be handled")
    assert [type(error) for error in leg.errors] == [ZeroDivisionError]


async def test_an_error_in_publishing_fails_the_service(sim, library):
    leg = Leg(library, sim.settings_urls, sim.tokens)
    leg.flush = lambda: 1 / 0
    assert isinstance((await until(lambda: leg.errors))[0], ZeroDivisionError)
    leg.sockets.close(1)
