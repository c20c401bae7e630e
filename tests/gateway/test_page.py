"""The page in a real browser, against a scripted cluster."""

import ast
import asyncio
import re
import shlex

import msgspec
import pytest
from msgspec.structs import replace
from playwright.async_api import expect

from polybus.wire import subjects
from polybus.wire.catalogue import EventReply, SeriesReply
from polybus.wire.errors import NOT_SUBSCRIBED, Failure
from polybus.wire.health import Checks, Coverage, Health
from polybus.wire.market import Lifecycle, Outcome
from tests.client.publisher import Source, windows
from tests.gateway.browser import PHONE, cells, visiting
from tests.gateway.harness import gateway
from tests.support.arbitrage import event, opportunity
from tests.support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="module")

HOSTILE = "=1+1 <img src=x onerror=alert(1)></script>'\"; $(id) `id` \x1b[2J \u202egnp.exe\nnext"
AS_SHOWN = "=1+1 <img src=x onerror=alert(1)></script>'\"; $(id) `id` \\u001b[2J \\u202egnp.exe\\u000anext"


async def expect_live(page):
    await expect(page.locator("#market .title .status")).to_have_text("live")
    await expect(page.locator("#rows .status")).to_have_text(["live"])
    await expect(page.locator(".warning, #alarm p, .not-live")).to_have_count(0)


async def expect_not_live(page, status="stale"):
    await expect(page.locator("#market.not-live .warning")).to_contain_text("Not live")
    await expect(page.locator(".status")).to_have_text([status, status])
    await expect(page.locator("#rows .c-bid")).to_have_css("text-decoration-line", "line-through")
    await expect(page).to_have_title(re.compile("^NOT LIVE"))


async def test_the_table_is_searched_sorted_and_walked_by_keyboard_and_the_address_keeps_the_view(browser):
    sources = [Source(at, question=f"Will it {word}?") for at, word in enumerate(("rain", "snow", "rain hard"), 1)]
    sources[1].update(bids=[("0.55", "1")])
    sources[2].update(bids=[("0.4", "0")])
    async with gateway(*sources) as harness, visiting(browser, harness.url) as page:
        names = page.locator("#rows .c-market")
        await expect(names).to_have_text(["Will it rain?", "Will it snow?", "Will it rain hard?"])
        await expect(page.locator(".source")).to_have_text("Simulated")
        bid = page.get_by_role("button", name=re.compile(r"^Bid( .)?$"))
        await bid.click()
        await expect(page.locator("#rows .c-bid")).to_have_text(["0.55", "0.40", "\N{EN DASH}"])
        await bid.click()
        await expect(page.locator("#rows .c-bid")).to_have_text(["0.40", "0.55", "\N{EN DASH}"])

        await page.keyboard.type("/RAIN will")
        await expect(names).to_have_text(["Will it rain?", "Will it rain hard?"])
        for key in ("Enter", "ArrowDown", "o"):
            await page.keyboard.press(key)
        await expect(page).to_have_url(f"{harness.url}/#/markets/market-3?q=RAIN+will&sort=bid&outcome=1")
        await page.reload()
        await expect(page.locator("h1")).to_have_text("Will it rain hard?")
        await expect(page.locator(".outcomes [aria-pressed=true]")).to_have_text("No")
        await expect(page.locator("#rows [aria-selected=true] .c-market")).to_have_text("Will it rain hard?")
        await page.keyboard.press("Escape")
        await expect(page.locator("#market")).to_be_hidden()
        await until(lambda: harness.metric("viewed_markets") == 0)


async def test_a_market_shows_exact_numbers_and_its_trades_with_their_gaps(browser):
    source = Source(tick_size="0.001")
    source.update(
        bids=[("0.4", "0.1"), ("0.3", "0.2"), ("0.000001", "9007199254740993.000001")], asks=[("0.57", "0.004")]
    )
    async with gateway(source) as harness, visiting(browser, f"{harness.url}/#/markets/market-1") as page:
        await expect_live(page)
        assert await cells(page.locator(".ladder tr.bid")) == [
            ["0.400000", "0.10", "0.10"],
            ["0.300000", "0.20", "0.30"],
            ["0.000001", "9,007,199,254,740,993.00", "9,007,199,254,740,993.30"],
        ]
        await expect(page.locator(".ladder tr.bid .total > span").last).to_have_attribute(
            "title", "9007199254740993.300001"
        )
        await expect(page.locator("#rows .c-asksize")).to_have_text("<0.01")
        await expect(page.locator(".ladder tr.ask .at")).to_have_text(["0.600000", "0.570000"])
        await expect(page.locator(".middle b")).to_have_text(["0.485", "0.170"])
        await expect(page.locator(".depth path.area, .prices path.line")).to_have_count(4)
        await expect(page.locator(".times")).to_contain_text("never")

        await harness.publisher.send(source, source.trade(1500))
        await expect(page.locator("#rows .c-last")).to_have_text("0.070")
        record = source.record
        gap = Lifecycle(type="gap", source="sim", market=record.market, sent_us=0, record=record, reason="cut")
        await harness.publish(subjects.lifecycle(record.group, record.market), gap)
        await expect(page.locator(".trades tbody tr")).to_have_count(2)
        assert await cells(page.locator(".trades tbody tr")) == [
            ["Trades may be missing here: cut"],
            ["00:00:01.500", "buy", "0.070", "2.01", "Yes"],
        ]
        await expect(page.locator(".prices circle")).to_have_count(1)

        heartbeat = source.status
        source.status = lambda: replace(heartbeat(), verified_ms=502)
        await harness.publisher.send(source, source.status())
        await expect(page.locator(".times dd").last).to_have_text("00:00:00.5020.5s before")


async def test_a_book_that_is_not_live_never_looks_live(browser):
    source = Source()
    async with (
        gateway(source, values={"heartbeat_secs": 1}) as harness,
        visiting(browser, f"{harness.url}/#/markets/market-1") as page,
    ):
        for status in ("suspect", "stale", "novel"):
            await expect_live(page)
            source.state = status
            await expect_not_live(page, status)
            source.state = "live"

        await expect_live(page)
        harness.publisher.beating = False
        await expect_not_live(page)
        harness.publisher.beating = True
        await expect_live(page)
        assert await page.locator(".prices .outage").get_attribute("d")

        harness.nats.kill()
        await expect(page.locator("#alarm")).to_contain_text("lost its connection to NATS")
        await expect_not_live(page)
        source.update(bids=[("0.45", "3")])
        harness.nats.start()
        await expect_live(page)
        await expect(page.locator(".ladder tr.bid .at")).to_have_text(["0.45", "0.40"])
        await expect(page.locator(".trades .gap")).to_contain_text("disconnected")

        source.state = "closed"
        await expect_not_live(page, "closed")


class Relay:
    """Stands between the browser and the gateway, and can stall without closing, as a bad network does."""

    def __init__(self, port):
        self.port, self.flowing, self.writers = port, asyncio.Event(), []
        self.flowing.set()

    async def serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.writers += [writer, far_writer]
        await asyncio.gather(self.copy(reader, far_writer), self.copy(far_reader, writer), return_exceptions=True)

    async def copy(self, reader, writer):
        while (data := await reader.read(65536)) and await self.flowing.wait():
            writer.write(data)
        writer.close()

    def cut(self):
        for writer in self.writers:
            writer.close()


async def test_the_page_says_so_when_its_own_connection_stalls_or_breaks(browser):
    source = Source()
    async with gateway(source) as harness:
        relay = Relay(harness.port)
        server = await asyncio.start_server(relay.serve, "127.0.0.1", 0)
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/#/markets/market-1"
        async with server, visiting(browser, url) as page:
            for price, fault in (("0.41", lambda: None), ("0.42", relay.cut)):
                await expect_live(page)
                relay.flowing.clear()
                fault()
                await expect(page.locator("#alarm")).to_contain_text("no connection to the gateway")
                await expect_not_live(page)
                await harness.publisher.send(source, source.update(bids=[(price, "1")]))
                relay.flowing.set()
                await expect(page.locator(".ladder tr.bid .at").first).to_have_text(price)
            await expect_live(page)


async def test_hostile_text_stays_text(browser):
    outcomes = (Outcome(HOSTILE, "101"), Outcome("No", "102"))
    source = Source(question=HOSTILE, slug=HOSTILE, event=HOSTILE, outcomes=outcomes)
    market = source.record.market
    async with gateway(source) as harness, visiting(browser, harness.url) as page:
        await expect(page.locator("#rows .c-market")).to_have_text(AS_SHOWN)
        await page.locator("#rows .c-market a").click()
        await expect_live(page)
        await expect(page.locator("h1")).to_have_text(AS_SHOWN)
        await expect(page).to_have_title(f"{AS_SHOWN} · Simulated · polybus")

        copied = {}
        for kind in ("Python", "Terminal", "NATS", "HTTP"):
            await page.get_by_role("button", name=kind).click()
            await expect(page.locator(".snippet [aria-pressed=true]")).to_have_text(kind)
            await page.get_by_role("button", name="Copy", exact=True).click()
            await expect(page.locator(".copy")).to_have_text("Copied")
            copied[kind] = await page.evaluate("navigator.clipboard.readText()")
        texts = [node.value for node in ast.walk(ast.parse(copied["Python"])) if isinstance(node, ast.Constant)]
        assert sorted(texts) == [market, harness.nats.url]
        assert shlex.split(copied["Terminal"]) == [f"POLYBUS_NATS_URL={harness.nats.url}", "polybus", "watch", market]
        assert shlex.split(copied["NATS"])[-1] == subjects.book("*", market)
        assert shlex.split(copied["HTTP"]) == ["curl", f"{harness.url}/api/v1/books/{market}?depth=10"]

        found = opportunity(event("yes", "0.3", "0.3", "0.3", slug=HOSTILE))
        await harness.publish(subjects.arb("race"), replace(found, expires_us=found.sent_us + 10**9))
        await page.keyboard.press("2")
        await expect(page.locator(".opportunity tbody a")).to_have_text([AS_SHOWN] * 3)
        await page.keyboard.press("3")

        async def reason_shown():
            health = Health(source="sim", sent_us=0, level=2, reasons=[HOSTILE], coverage=Coverage())
            await harness.publish(subjects.HEALTH, health)
            return await page.locator(".reasons li").all_text_contents() == [AS_SHOWN]

        await until(reason_shown)
        assert await page.locator("img, script").count() == 2  # the logo, and the page's own module
        assert not re.search("[\x1b\u202e]", await page.content())


async def test_the_cluster_view_says_which_checks_are_in_force(browser):
    counts = {"holes": 7, "twin_repairs": 6, "audits": {"level": 40, "failed": 3}, "mismatches": {"book": 2}}
    checks = Checks(sequence="stood_down", audit="working", **counts)
    async with gateway(Source(1)) as harness, visiting(browser, f"{harness.url}/#/cluster") as page:

        async def shown():
            health = Health(source="sim", sent_us=0, level=0, coverage=Coverage(), checks=checks)
            await harness.publish(subjects.HEALTH, health)
            figures = await page.locator(".checks dd").all_text_contents()
            return figures == ["stood down", "7", "6", "2", "0", "working", "40", "0", "0", "3"]

        await until(shown)


async def test_links_to_what_the_table_does_not_have(browser):
    carried, listed = Source(1), Source(2, state="listed", reason="too little volume")
    async with (
        gateway(carried) as harness,
        visiting(browser, f"{harness.url}/#/markets/%zz?sort=constructor&outcome=9") as page,
    ):
        await expect(page.locator("#market")).to_contain_text("no market is called %zz")
        harness.replies[subjects.GET_MARKET, "race"] = EventReply("race", "race", [carried.record, listed.record])
        for name in (listed.record.slug, listed.record.market):
            harness.replies[subjects.GET_MARKET, name] = {"type": "market"} | msgspec.to_builtins(listed.record)
        harness.replies[f"{subjects.GET_BOOK}.{listed.record.market}"] = Failure("follow it first", NOT_SUBSCRIBED)
        await page.keyboard.type("/race\n")
        await page.locator(".choices").get_by_text("Market 2?").click()
        await expect(page.locator(".warning")).to_contain_text("not subscribed (too little volume)")
        await page.go_back()
        await expect(page.locator(".choices li")).to_have_count(2)


async def test_two_thousand_markets_take_only_a_screenful_of_rows(browser):
    sources = [Source(number) for number in range(1, 2001)]
    async with gateway(values={"heartbeat_secs": 600}) as harness:
        harness.catalogued += sources  # not the publisher's, which would repeat each of them ten times a second
        harness.replies |= {f"{subjects.GET_TOP}.{source.record.market}": source.top() for source in sources}
        async with visiting(browser, harness.url) as page:
            await expect(page.locator("#filters b")).to_have_text(["2,000", "2,000", "0"])
            await page.keyboard.press("End")
            await expect(page.locator("#rows [aria-selected=true]")).to_contain_text("Market 2000?")
            await expect(page.locator("#rows [aria-selected=true]")).to_be_in_viewport(ratio=0.9)
            assert await page.locator("#rows .row").count() < 50
            sources[1234].state = "stale"
            await harness.publisher.send(sources[1234], sources[1234].top())
            await page.get_by_role("button", name="Not live 1").click()
            await expect(page.locator("#rows .c-market")).to_have_text(["Market 1235?"])


async def test_it_fits_a_phone_in_both_themes(browser):
    source = Source(question="Long " * 40 + "x" * 200)
    source.update(asks=[(f"0.7{step:03}1", "1") for step in range(300)])
    async with gateway(source) as harness, visiting(browser, harness.url, PHONE) as page:
        await expect(page.locator("#rows .c-ask")).to_be_in_viewport(ratio=1)
        await expect(page.locator(".source")).to_be_in_viewport(ratio=1)
        await page.locator("#rows .c-bid").click()
        await expect(page.locator(".ladder tr.bid")).to_be_visible()
        await expect(page.locator("#list")).to_be_hidden()
        await page.get_by_role("button", name="All 302").click()
        await expect(page.locator(".beyond")).to_have_text("101 more")
        await expect(page.locator(".ladder tr.ask").last).to_be_in_viewport(ratio=0.9)
        too_wide = "all => all.filter(each => each.scrollWidth > each.clientWidth).map(each => each.className)"
        boxes = page.locator("html, #header, #market, .card")
        assert await boxes.evaluate_all(too_wide) == []
        await page.set_viewport_size({"width": 1050, "height": 700})
        await expect(page.locator("#list")).to_be_visible()
        assert await boxes.evaluate_all(too_wide) == []

        dark, light = "rgb(12, 15, 20)", "rgb(243, 244, 246)"
        await expect(page.locator("body")).to_have_css("background-color", light)
        await page.emulate_media(color_scheme="dark")
        await expect(page.locator("body")).to_have_css("background-color", dark)
        await page.locator("button.theme").click()
        await page.reload()
        await expect(page.locator("body")).to_have_css("background-color", light)


async def test_a_series_shows_its_open_window_with_the_time_left_and_never_another(browser):
    async with gateway(*(sources := windows())) as harness, visiting(browser, f"{harness.url}/#/markets/btc") as page:
        await expect(page.locator("#market h1")).to_have_text("Market 2?")
        await expect(page.locator("#market .window")).to_contain_text("Time left")
        await expect(page.locator(".snippet pre")).to_contain_text('follow("btc")')
        harness.replies[subjects.GET_MARKET, "btc"] = SeriesReply("btc", "btc", None, sources[2].record)
        ended = replace(sources[1].record, end_ms=sources[1].record.start_ms + 1)
        news = Lifecycle(type="tick_size", source="sim", market=ended.market, sent_us=0, record=ended)
        sources[1].record = ended
        await harness.publish(subjects.lifecycle("btc", ended.market), news)
        await expect(page.locator("#market")).to_contain_text("it has no open window")
