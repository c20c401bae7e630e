import asyncio
import contextlib
import socket
from urllib.parse import quote

from polybus.gateway.service import run
from polybus.runtime.service.runner import Service
from polybus.wire import subjects
from polybus.wire.catalogue import EventReply, SeriesReply
from polybus.wire.errors import NOT_SUBSCRIBED, Failure
from tests.client.publisher import Source
from tests.gateway.harness import gateway
from tests.support.settings import make_settings
from tests.support.waiting import until

API_ONLY = {"gateway.keep_history": False}  # so that every request on the bus is the API's


async def exchange(port, request):
    """All that the gateway sends before it closes the connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
        writer.write(request)
        return await asyncio.wait_for(reader.read(), 30)
    return b""


async def test_markets_and_books_by_any_name():
    one, two = Source(1), Source(2)
    one.update(bids=[("0.000001", "123456789012345678.000001")])
    async with gateway(one, two, values=API_ONLY) as harness:
        status, page = await harness.get("/api/v1/markets?query=market&state=subscribed&followed=true&limit=5")
        assert (status, page["type"], page["total"]) == (200, "markets", 2)
        asked = {"query": "market", "state": "subscribed", "followed": True, "limit": 5}
        assert harness.publisher.asked(subjects.GET_MARKETS) == [asked]
        assert (await harness.get("/api/v1/markets/market-2"))[1]["question"] == "Market 2?"

        _, book = await harness.get("/api/v1/books/market-1")
        assert book["books"][0]["bids"] == [["0.4", "10"], ["0.000001", "123456789012345678.000001"]]
        assert (book["status"], book["source"], book["seq"]) == ("live", "sim", 2)
        _, book = await harness.get(f"/api/v1/books/{one.record.market}?depth=1")
        assert book["books"][0]["bids"] == [["0.4", "10"]]

        link = "https://venue.test/event/e?tid=1"
        harness.replies[subjects.GET_MARKET, link] = EventReply("e", "e", [two.record])
        harness.replies[subjects.GET_MARKET, "btc"] = SeriesReply("btc", "btc", two.record, one.record)
        for name in (quote(link, safe=""), "btc"):
            assert (await harness.get(f"/api/v1/books/{name}"))[1]["market"] == two.record.market


async def test_each_mistake_gets_its_status_and_its_cause():
    one, two = Source(1), Source(2)
    async with gateway(one, two, values=API_ONLY) as harness:
        harness.replies[subjects.GET_MARKET, "race"] = EventReply("race", "race", [one.record, two.record])
        harness.replies[f"{subjects.GET_BOOK}.{two.record.market}"] = Failure("follow it first", NOT_SUBSCRIBED)
        for path, status, cause in [
            ("markets?limit=0", 400, "limit"),
            ("markets?limit=many", 400, "limit"),
            ("markets?limit=1&limit=2", 400, "twice"),
            ("markets?state=odd", 400, "state"),
            ("markets?q=btc", 400, "takes query"),
            (f"markets/{'x' * 1001}", 400, "1000"),
            ("books/market-1?depth=-1", 400, "depth"),
            ("books/race", 400, "event of 2 markets"),
            ("books/a.%3E%20b", 404, "no market"),
            ("books/market-2", 409, "follow it first"),
            ("nothing", 404, "no such route"),
        ]:
            found, body = await harness.get(f"/api/v1/{path}")
            assert (found, body["type"]) == (status, "error") and cause in body["error"], path

        harness.nats.kill()
        await until(lambda: harness.service.not_ready() == "waiting for NATS")
        status, body = await harness.get("/api/v1/books/market-1")
        assert (status, body["code"]) == (503, "not_ready")
        harness.nats.start()

        async def recovered():
            return (await harness.get("/api/v1/books/market-1"))[0] == 200

        await until(recovered)


async def test_the_guards_stand_before_every_route(caplog):
    async with gateway(Source(), values=API_ONLY) as harness:
        for path in ("/", "/page/main.js", "/api/v1/status", "/stream"):
            assert (await harness.get(path, headers={"Host": "other.test"}))[0] == 421
            assert (await harness.get(path, headers={"Origin": "http://other.test"}))[0] == 403
        assert (harness.metric('refused_total{reason="host"}'), harness.publisher.requests) == (4, [])
        async with harness.http.delete(f"{harness.url}/api/v1/status") as response:
            assert response.status == 405
        announced = b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999999\r\n\r\n"
        assert (await exchange(harness.port, announced)).startswith(b"HTTP/1.1 413")
        for line in (b"GET /%s HTTP/1.1", b"GET / HTTP/1.1\r\nCookie: %s"):
            assert b" 400 " in await exchange(harness.port, line % (b"x" * 9000) + b"\r\nHost: localhost\r\n\r\n")
        outside = b"GET /page/../service.py HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
        assert (await exchange(harness.port, outside)).startswith(b"HTTP/1.1 404")
        assert not [record for record in caplog.records if record.exc_info]

        async with harness.http.get(harness.url) as page:
            policy = page.headers["Content-Security-Policy"]
            assert "default-src 'none'" in policy and "unsafe" not in policy
        async with harness.http.get(harness.url, headers={"If-None-Match": page.headers["ETag"]}) as again:
            assert again.status == 304


async def test_connections_are_bounded_and_idle_ones_make_room():
    async with gateway(Source(), values={"gateway.max_connections": 2, "gateway.slow_client_secs": 2}) as harness:
        idle = [asyncio.create_task(exchange(harness.port, start)) for start in (b"", b"GET / HTTP/1.1\r\nHo")]
        await until(lambda: harness.metric("connections") == 2)
        assert b"gateway.max_connections" in await exchange(harness.port, b"")
        assert await asyncio.gather(*idle) == [b"", b""]
        assert (await harness.get("/api/v1/books/market-1"))[0] == 200


async def test_a_port_that_is_taken_is_named(caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        service = Service("gateway", make_settings({"gateway.port": taken.getsockname()[1]}))
        assert await service.run(run, bus=False) == 1
    assert any("gateway.port" in getattr(record, "fields", {}).get("cause", "") for record in caplog.records)
