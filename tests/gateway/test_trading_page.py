"""What the page shows a trader, in a real browser against a scripted cluster."""

import re
import time
from decimal import Decimal

import pytest
from msgspec.structs import replace
from playwright.async_api import expect

from polybus.gateway import views
from polybus.wire import subjects
from polybus.wire.accounts import (
    GET_ACCOUNTS,
    AccountPosition,
    AccountReport,
    Accounts,
    Block,
    Fill,
    LimitUse,
    Order,
    RefusalCount,
    RefusedRequest,
)
from polybus.wire.bots import GET_BOTS, Bots, BotStatus
from polybus.wire.history import GET_HISTORY, HistoryPage
from polybus.wire.live import GET_WALLET, Wallet
from polybus.wire.market import Lifecycle, Outcome
from polybus.wire.orders import GET_LEDGER, LedgerReport
from tests.client.publisher import Source, windows
from tests.gateway.browser import DESKTOP, PHONE, cells, visiting
from tests.gateway.harness import gateway
from tests.history.test_profit import fill
from tests.support.markets import make_price
from tests.support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="module")

TOO_WIDE = "all => all.filter(each => each.scrollWidth > each.clientWidth).map(each => each.className)"


async def has_rows(harness):
    """The gateway has asked for the tops by itself, with no page open."""
    await until(lambda: harness.service.stats()["rows"])


async def test_a_window_shows_its_underlying_against_the_price_to_beat(browser):
    source = windows()[1]
    source.record = record = replace(source.record, underlying="btcusd", twap_secs=60)

    async def tick(seq, back_secs=0, **fields):
        await harness.publish(subjects.price("btcusd"), make_price(seq, int(1e6 * (time.time() - back_secs)), **fields))

    async with gateway(source) as harness:
        await has_rows(harness)
        for seq, back_secs in enumerate((21, 20, 11, 10), 1):
            await tick(seq, back_secs)
        async with visiting(browser, f"{harness.url}/#/markets/market-2", PHONE) as page:
            figures = page.locator(".window dd")
            await expect(figures.nth(0)).to_have_text(re.compile(r"^[234]:\d\d$"))
            await expect(figures.nth(1)).to_have_text("unknown")
            await expect(page.locator(".underlying .line.twap")).to_have_attribute(
                "d", re.compile(r"^(M[\d. ]+L[\d. ]+){2}$")
            )

            source.record = record = replace(record, price_to_beat="65010.256", price_to_beat_source="chainlink")
            news = Lifecycle(type="price_to_beat", source="sim", market=record.market, sent_us=0, record=record)
            await harness.publish(subjects.lifecycle("btc", record.market), news)
            await expect(figures.nth(1)).to_have_text("65,010.26opening tick")
            for fields, text in ({}, "65,005.00\N{MINUS SIGN}5.26"), ({"provider": "binance"}, "65,005.00"):

                async def shown(fields=fields, text=text):
                    await tick(5, **fields)
                    return await figures.nth(2).text_content() == text

                await until(shown)
            await expect(page.locator(".window dt").nth(2)).to_have_text("TWAP, binance")
            await expect(figures.nth(2)).to_have_text("65,005.00stale")  # nothing more is published
            assert await page.locator("html, #market, .card, .window").evaluate_all(TOO_WIDE) == []

            await expect(page.locator(".snippet pre")).to_contain_text('follow("btc")')
            await page.get_by_role("button", name="NATS").click()
            await expect(page.locator(".snippet pre")).to_contain_text("pm.v1.top.btc.*")


async def test_a_window_that_resolves_by_binance_shows_only_binances_price(browser):
    source = windows()[1]
    about = {"resolution_source": "https://www.binance.com/en/trade/BTC_USDT", "price_to_beat": "65003"}
    source.record = replace(source.record, underlying="btcusd", price_to_beat_source="gamma", **about)

    async def shows(provider, selector, text):
        price = make_price(1, int(1e6 * time.time()), kind="spot", window_secs=0, provider=provider)
        await harness.publish(subjects.price("btcusd"), price)
        return text in await page.locator(selector).text_content()

    async with gateway(source) as harness:
        await has_rows(harness)
        async with visiting(browser, f"{harness.url}/#/markets/market-2") as page:
            await until(lambda: shows("chainlink", ".card.underlying", "does not resolve by chainlink"))
            await expect(page.locator(".window")).not_to_contain_text("65,001")
            await until(lambda: shows("binance", ".window", "Spot, binance65,001"))


async def test_everything_is_in_terms_of_one_side_and_the_past_is_there_on_opening(browser):
    source = Source(outcomes=(Outcome("No", "101"), Outcome("Yes", "102")))
    source.books["102"].set_bid("0.45", "1")
    async with gateway(source) as harness:
        await has_rows(harness)
        await harness.publisher.send(source, replace(source.trade(1500), outcome="No"))
        async with visiting(browser, f"{harness.url}/#/markets/market-1") as page:
            await expect(page.locator("#rows :is(.c-outcome, .c-bid, .c-last)")).to_have_text(["Yes", "0.45", "0.93"])
            await expect(page.locator(".outcomes [aria-pressed=true]")).to_have_text("Yes")
            await expect(page.locator(".trades tbody td")).to_have_text(["00:00:01.500", "sell", "0.93", "2.01", "No"])
            await page.keyboard.press("o")
            await expect(page.locator(".trades tbody td")).to_have_text(["00:00:01.500", "buy", "0.07", "2.01", "No"])


async def test_the_movers_sort_first_and_the_watchlist_is_kept(browser, monkeypatch):
    monkeypatch.setattr(
        views.Row, "_at", lambda row, at_ms: ("0.4", "0.6") if at_ms > 1000 * (time.time() - 200) else ()
    )
    sources = [Source(number) for number in (1, 2, 3)]
    sources[1].update(bids=[("0.42", "1")])
    sources[2].update(asks=[("0.5", "1")])
    async with gateway(*sources) as harness, visiting(browser, harness.url) as page:
        await page.get_by_role("button", name="1 min").click()
        await expect(page.locator("#rows .c-change1")).to_have_text(["\N{MINUS SIGN}0.050", "+0.010", "0"])
        await expect(page.locator("#rows .c-change5")).to_have_text(["\N{EN DASH}"] * 3)
        await page.locator("#rows .c-watch button").nth(1).click()
        await page.get_by_role("button", name="Watchlist").click()
        await page.reload()
        await expect(page.locator("#rows .c-market")).to_have_text(["Market 2?"])
        await page.keyboard.press("j")
        await expect(page.locator("#rows [aria-selected=true]")).to_have_count(1)
        await page.keyboard.press("w")
        await expect(page.locator("#nothing")).to_contain_text("None is starred")


def account(name, mode, source, token, price):
    where = {"market": source.record.market, "slug": source.record.slug, "token": token, "outcome": token}
    made = where | {"account": name, "client_id": "a", "mode": mode, "side": "BUY", "price": Decimal(price)}
    times = {"created_us": 1, "updated_us": 1}
    order = Order(
        **made,
        **times,
        source="sim",
        time_in_force="GTC",
        size=Decimal("1E+1"),
        filled=Decimal(4),
        state="partly_filled",
    )
    money = dict.fromkeys(("cash", "available", "realised", "fees", "worst_case"), Decimal("0E-8"))
    return AccountReport(
        **money,
        account=name,
        mode=mode,
        seq=1,
        marked=Decimal("0.404") if mode == "paper" else None,
        positions=[AccountPosition(**where, size=Decimal(4), cost=Decimal("1.6"), mark=None)],
        orders=[order],
        fills=[Fill(**made, id="f", size=Decimal(4), fee=Decimal(0), maker=True, at_us=10**6)],
    )


async def test_accounts_are_marked_paper_or_live_and_their_orders_are_on_the_ladder(browser):
    source = Source()
    accounts = [
        account("maker", "paper", source, source.yes, "0.450"),
        account("real", "live", source, source.no, "0.4"),
    ]
    async with gateway(source) as harness:
        harness.replies[GET_ACCOUNTS] = Accounts(accounts)
        async with visiting(browser, f"{harness.url}/#/markets/market-1", PHONE) as page:
            await expect(page.locator(".ladder .at")).to_have_text(["0.60live 6", "0.45paper 6", "0.40"])
            await expect(page.locator(".middle b")).to_have_text(["0.50", "0.20"])
            assert [row[-1] for row in await cells(page.locator(".own tbody tr"))] == ["+$0.40", "\N{EN DASH}"]
            await page.keyboard.press("4")
            await expect(page.locator(".account-list .tag")).to_have_text(["paper", "live"])
            assert await page.locator("html, #header, .card").evaluate_all(TOO_WIDE) == []
            harness.replies[GET_ACCOUNTS] = Accounts([])
            await expect(page.locator("#accounts")).to_contain_text("None yet")
        assert all(subject.startswith("pm.v1.get.") for subject, _ in harness.publisher.requests)


MARKUP = "<b>=lunch</b>"
SCROLLING = """all => all.filter(each => each.scrollWidth > each.clientWidth + 1 && each.clientWidth
    || each.scrollHeight > each.clientHeight && getComputedStyle(each).overflowY !== "visible"
).map(each => each.className)"""


def script_a_halted_live_account(harness, source):
    report = account("real", "live", source, source.yes, "0.45")
    cause = {"account": "real", "kind": "refused", "code": "daily_loss"}
    report.refusals = [RefusalCount(**cause, count=1234, last_us=10**6)]
    report.latest_refusals = [RefusedRequest(**cause, request="order", detail=MARKUP + "x" * 200, at_us=10**6)]
    report.limit_use = [LimitUse(scope="account", name="max_daily_loss", limit=Decimal(25), used=Decimal("24.5"))]
    report.due = Decimal(7)
    totals = dict.fromkeys(("realised", "fees", "open_cost", "open_payout", "exposure", "at_risk", "worst_case"), "0")
    halts = [Block(mode=mode, code="halted", cause=MARKUP, remedy="resume") for mode in ("paper", "live")]
    stops = {"halted": True, "halt_reason": MARKUP, "breaker_tripped": False, "blocks": halts, "daily_loss": "0"}
    harness.replies |= {
        GET_ACCOUNTS: Accounts([report]),
        GET_LEDGER: LedgerReport(mode="paper", sources=[], counts={}, positions=[], orders=[], **totals, **stops),
        GET_BOTS: Bots(bots=[BotStatus(name="maker", state="failed", accounts=["real"], error=MARKUP, error_us=1)]),
        GET_WALLET: Wallet(address="0x1", venue="", simulated=True, cash=Decimal(90), redeemable=[], refusal=None),
    }
    fills = [replace(row, slug=MARKUP[3:]) for row in (fill(1, "BUY", 10, "0.4"), fill(2, "SELL", 10, "0.5"))]
    others = harness.publisher._reply

    def reply(subject, body):
        return HistoryPage(rows=[] if "table" in body else fills) if subject == GET_HISTORY else others(subject, body)

    harness.publisher._reply = reply


async def test_one_account_says_why_its_bot_has_stopped_and_every_view_shows_the_halt(browser):
    source = Source()
    async with gateway(source) as harness:
        script_a_halted_live_account(harness, source)
        async with visiting(browser, harness.url) as page:
            for key in "1234":
                await page.keyboard.press(key)
                await expect(page.locator("#halts p")).to_have_text([f"Trading is halted: {MARKUP} (resume)"])
                await expect(page.locator("a.health.bad")).to_have_text("halted")
                await expect(page.locator(".levels .good")).to_have_count(0)
            await page.get_by_role("link", name="real").click()
            await expect(page.locator(".summary .bot")).to_contain_text(["Bot maker failed"])
            await expect(page.locator(".limits")).to_contain_text("$24.50 of $25.00")
            await expect(page.locator(".refusals")).to_contain_text(f"order refused: {MARKUP}")
            await expect(page.locator(".wallet dd").first).to_have_text("$90.00")
            await expect(page.locator(".by-market td")).to_have_text([MARKUP[3:], "+$1.00", "$9.00", "2"])
            fills = await cells(page.locator(".fills tbody tr"))
            assert fills == [["00:00:01", "market-1", "101", "buy", "0.45", "4.00", "$0.00", "maker"]]
            for viewport in DESKTOP, PHONE:
                await page.set_viewport_size(viewport)
                assert await page.locator("html, #accounts :is(.card, .scroll)").evaluate_all(SCROLLING) == []
            async with page.expect_download() as started:
                await page.get_by_role("link", name="fills").click()
            heading, bought, _ = (await (await started.value).path()).read_text().splitlines()
            assert heading.startswith("time,account,mode,slug") and ",'=lunch</b>," in bought
            harness.replies[GET_LEDGER].blocks = []
            await expect(page.locator("#halts p")).to_have_count(0)
        assert (await harness.get("/api/v1/accounts/No%22pe/history.csv"))[0] == 400
