"""The executor and the real SDK, against the simulator over HTTP."""

import ast
import asyncio
import contextlib
import dataclasses
import itertools
import pkgutil
import time
from decimal import Decimal

import msgspec
import pytest
import pytest_asyncio

from polybus.exchange.executor import FillReport, Placement, Refusal, Signed, StateChanged
from polybus.polymarket.exchange import Polymarket
from polybus.polymarket.trading import sdk
from polybus.polymarket.trading.hosts import venue_hosts
from polybus.runtime.config import ConfigError
from polybus.sim import SimSettings
from polybus.sim.server import serve
from polybus.wire.accounts import FINAL_STATES
from tests.live.orders import new_order, record_of
from tests.live.rig import live_values
from tests.support.cluster import ROOT
from tests.support.settings import make_settings, venue_urls
from tests.support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="module")
QUIET = SimSettings(markets=24, rate=0, v2_every=3, settlement_ms=20, quirks=False, series=("btc-updown-4h",))


class Rig:
    """Stands in for the engine."""

    def __init__(self, venue, session):
        self.venue, self.session, self.reports, self.names = venue, session, [], itertools.count()
        self.executor = session.executor(self.reports.append)
        self.wallet = venue.orders.wallet(session.sdk.wallet)
        self.markets = list(venue.markets.values())

    def market(self, wanted=lambda market: market.tag.label == "Weather" and market.version == "v1"):
        market = next(filter(wanted, self.markets))
        self.venue.set_levels(market.id, {"0.4": "100"}, {"0.5": "10", "0.52": "100"}, replace=True)
        return market

    def of(self, order, kind):
        return [each for each in self.reports if isinstance(each, kind) and each.order == order.id]

    def fills(self, order):
        """The latest report of each."""
        return list({each.id: each for each in self.of(order, FillReport)}.values())

    def states(self, order):
        return [each.state for each in self.of(order, StateChanged)]

    async def sign(self, market, **fields):
        order = new_order(market, str(next(self.names)), time.time(), **fields)
        assert not self.executor.prepare(order, record_of(market))
        return order, (await until(lambda: self.of(order, Signed)))[0]

    async def place(self, market, last_check=lambda order: None, **fields):
        order, signed = await self.sign(market, **fields)
        batch = [Placement(order, record_of(market), signed)]
        await until(lambda: not self.executor.refusal(batch))
        self.executor.submit(batch, last_check)
        return msgspec.structs.replace(order, venue_id=signed.venue_id)

    async def end(self, order):
        await until(lambda: FINAL_STATES.intersection(self.states(order)))
        return self.states(order)[-1]


@contextlib.asynccontextmanager
async def simulated(folder):
    async with serve(QUIET) as simulator:
        yield simulator.venue, live_values(folder) | venue_urls(f"127.0.0.1:{simulator.port}")


@pytest_asyncio.fixture(loop_scope="module")
async def rig(logged_in):
    rig = Rig(*logged_in)
    running = asyncio.create_task(rig.executor.run())
    yield rig
    rig.venue.heal()
    rig.venue.orders.cancel(rig.wallet, list(rig.venue.orders.open))
    assert not running.done()
    running.cancel()
    assert max(rig.venue.orders.posts.values(), default=1) == 1


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def logged_in(tmp_path_factory):
    async with (
        simulated(tmp_path_factory.mktemp("key")) as (venue, values),
        Polymarket().trading_session(make_settings(values)) as session,
    ):
        yield venue, session


@pytest.mark.parametrize(
    "wanted",
    [
        lambda market: market.neg_risk,
        lambda market: market.version == "v2",
        lambda market: market.tag.label == "Sports",
        lambda market: market.tag.label == "Crypto",
    ],
    ids=["neg-risk", "v2", "delayed", "crypto"],
)
async def test_a_taker_pays_each_level_and_its_fee_exactly(rig, wanted):
    before = rig.wallet.cash
    order = await rig.place(rig.market(wanted), price="0.52", size="15")
    assert await rig.end(order) == "filled"
    fills = rig.fills(order)
    assert [(str(fill.price), fill.size) for fill in fills] == [("0.5", 10), ("0.52", 5)]
    await until(lambda: not rig.wallet.unconfirmed)
    assert before - rig.wallet.cash == sum(fill.price * fill.size + fill.fee for fill in fills)
    assert order.venue_id in rig.venue.orders.orders


async def test_a_fill_or_kill_buy_spends_its_amount_and_the_shares_can_be_sold(rig):
    market = rig.market()
    bought = await rig.place(market, price="0.52", size="10", amount=Decimal("5.2"), time_in_force="FOK")
    assert await rig.end(bought) == "filled"
    assert sum(fill.size for fill in rig.fills(bought)) == Decimal("10.384615")
    await until(lambda: not rig.wallet.unconfirmed)
    sold = await rig.place(market, side="SELL", price="0.4", size="10", time_in_force="FAK")
    assert await rig.end(sold) == "filled"
    killed = await rig.place(market, price="0.45", size="10", amount=Decimal("4.5"), time_in_force="FOK")
    assert await rig.end(killed) == "cancelled"


async def test_a_resting_order_is_filled_in_part_and_cancelled(rig):
    market = rig.market()
    expires_ms = int(time.time() + 600) * 1000
    order = await rig.place(market, price="0.45", size="20", post_only=True, time_in_force="GTD", expires_ms=expires_ms)
    await until(lambda: rig.states(order) == ["open"])
    rig.venue.set_levels(market.id, asks={"0.44": "7"})
    rig.executor.cancel([order])
    assert await rig.end(order) == "cancelled"
    assert [(str(fill.price), fill.size, fill.fee, fill.maker) for fill in rig.fills(order)] == [("0.45", 7, 0, True)]


@pytest.mark.parametrize(
    ("variant", "price", "end"),
    [("lose_request", "0.5", "rejected"), ("garble", "0.5", "filled"), ("bad_gateway", "0.41", "cancelled")],
)
async def test_an_unknown_order_is_settled_by_reads_and_never_posted_again(rig, variant, price, end):
    rig.venue.inject("order_error", variant=variant, count=1)
    rig.venue.inject("user_event", count=2 if price == "0.5" else 1)
    order = await rig.place(rig.market(), price=price, size="10")
    assert await rig.end(order) == end
    assert rig.states(order)[0] == "unknown"
    assert not rig.venue.orders.open


async def test_a_failed_settlement_is_taken_back_and_can_still_confirm(rig):
    rig.venue.inject("fail_settlement", variant="then_confirm", ms=100, count=1)
    order = await rig.place(rig.market(), price="0.5", size="10")
    await until(lambda: len(rig.of(order, FillReport)) == 3)
    assert [each.status for each in rig.of(order, FillReport)] == ["matched", "failed", "confirmed"]


@pytest.mark.parametrize(
    "mode", ["restarting", "cancel_only", "disabled", "trading_is_disabled", "rate_limited", "post_only"]
)
async def test_nothing_more_is_sent_in_a_mode_that_forbids_it(rig, mode):
    rig.venue.inject("restriction", variant=mode)
    market = rig.market()
    assert await rig.end(await rig.place(market, price="0.41", size="10")) == "rejected"
    second, signed = await rig.sign(market, price="0.41", size="10")
    assert rig.executor.refusal([Placement(second, record_of(market), signed)]).code == "venue_unavailable"
    assert "the venue said" in rig.executor.blocks()[0].cause
    if mode == "post_only":
        allowed = await rig.place(market, price="0.41", size="10", post_only=True)
        await until(lambda: rig.states(allowed) == ["open"])


async def test_the_simulator_checks_signatures_and_refuses_a_repeat(rig):
    session = rig.session
    _, signed = await rig.sign(rig.market(), price="0.41", size="10")
    altered = msgspec.json.encode(msgspec.json.decode(signed.payload) | {"maker_amount": 4_200_000}).decode()

    async def post(order):
        return (await session.clob.post({order.venue_id: session.sdk.body_of(order)}, lambda: None))[order.venue_id]

    assert (await post(Signed(signed.order, signed.venue_id, altered)))[:2] == ("invalid signature", "venue_refused")
    assert (await post(signed)).venue_id == signed.venue_id
    repeat = await post(signed)
    assert "Duplicated" in repeat.text and repeat.code is None
    del rig.venue.orders.posts[signed.venue_id]
    headers = {"POLY_API_KEY": session.sdk.login.api_key, "POLY_PASSPHRASE": session.sdk.login.passphrase}
    headers |= {"POLY_ADDRESS": session.sdk.signer, "POLY_TIMESTAMP": str(int(time.time())), "POLY_SIGNATURE": "AAAA"}
    async with session.http.get(f"{session.hosts.api_url}/data/orders", headers=headers) as response:
        assert response.status == 401


@pytest.mark.parametrize("kind", ["v1", "v2", "neg-risk"])
async def test_the_hash_for_other_wallet_types_is_computed_to_the_same_value(rig, monkeypatch, kind):
    market = rig.market(lambda market: kind == ("neg-risk" if market.neg_risk else market.version))
    _, signed = await rig.sign(market, price="0.41", size="10")
    monkeypatch.setattr(rig.session.sdk, "wallet_type", "GNOSIS_SAFE")
    assert (
        rig.session.sdk._hash(sdk.SignedOrder(**msgspec.json.decode(signed.payload)), market.neg_risk)
        == signed.venue_id
    )


async def test_heartbeats_carry_on_from_an_earlier_traders(rig):
    key, orders = rig.session.sdk.login.api_key, rig.venue.orders
    earlier = orders.heartbeat(key, orders._heartbeats.get(key, ""))
    await rig.place(rig.market(), price="0.41", size="10")
    await until(lambda: orders._heartbeats[key] != earlier)


async def test_a_batch_is_one_request_and_is_answered_order_by_order(rig):
    market = rig.market()
    signed = [await rig.sign(market, price="0.41", size=size) for size in ("10", "1")]
    batch = [Placement(order, record_of(market), signature) for order, signature in signed]
    await until(lambda: not rig.executor.refusal(batch))
    fault = rig.venue.inject("order_error", variant="slow", ms=1)
    rig.executor.submit(batch, lambda order: None)
    assert await rig.end(batch[1].order) == "rejected"
    refused = rig.of(batch[1].order, StateChanged)[0]
    assert (refused.reason, "lower than the minimum" in refused.detail) == ("min_size", True)
    assert (rig.states(batch[0].order), fault.hits) == (["open"], 1)


async def test_an_order_that_fails_the_last_check_never_reaches_the_venue(rig):
    order = await rig.place(rig.market(), lambda order: Refusal("halted", "lunch"), price="0.5", size="10")
    assert await rig.end(order) == "rejected"
    assert rig.of(order, StateChanged) == [StateChanged(order.id, "rejected", "halted", "lunch")]
    later = await rig.place(rig.market(), price="0.41", size="10")
    await until(lambda: rig.states(later) == ["open"])
    assert order.venue_id not in rig.venue.orders.posts


async def test_an_executor_that_is_stopped_sends_none_of_its_posts(rig):
    stopping = Rig(rig.venue, rig.session)
    order, signed = await stopping.sign(market := rig.market(), price="0.5", size="10")
    stopping.executor.submit([Placement(order, record_of(market), signed)], lambda order: None)
    stopping.executor.stop()
    later = await rig.place(market, price="0.41", size="10")
    await until(lambda: rig.states(later) == ["open"])
    assert signed.venue_id not in rig.venue.orders.posts


@pytest.mark.parametrize(("variant", "state"), [("unmatched", "open"), ("canceled", "cancelled")])
async def test_a_reply_s_status_that_the_sdk_does_not_know_is_read(rig, variant, state):
    rig.venue.inject("order_error", variant=variant, count=1)
    rig.venue.inject("user_event", variant="lose")
    order = await rig.place(rig.market(), price="0.41", size="10")
    assert await until(lambda: rig.states(order)) == [state]


async def test_a_resting_order_that_the_list_leaves_out_is_found_by_its_id(rig):
    order = await rig.place(rig.market(), price="0.41", size="10")
    fault = rig.venue.inject("omit_order")
    await until(lambda: fault.hits >= 4)
    assert rig.states(order) == ["open"] and order.venue_id in rig.venue.orders.open


async def test_winning_shares_are_shown_as_ready_to_redeem(rig):
    market = rig.market(lambda market: market.tag.label == "Science" and not market.neg_risk)
    rig.venue.transfer(rig.wallet.address, "12.5", market.tokens[0])
    rig.venue.resolve(market.id, 0)
    [ready] = await rig.session.sdk.redeemable()
    assert (ready.slug, ready.size, ready.value) == (market.slug, Decimal("12.5"), Decimal("12.5"))


async def test_other_prices_than_the_venues_own_are_refused(rig):
    record, replace = record_of(market := rig.market()), msgspec.structs.replace
    order = new_order(market, "a", time.time(), price="0.41", size="10")
    assert "'replay'" in rig.executor.refusal([Placement(replace(order, source="replay"), record)]).detail
    assert "'venue'" in rig.executor.refusal([Placement(order, replace(record, source="venue"))]).detail


@pytest.mark.parametrize(
    ("fault", "values", "failed"),
    [
        (None, {}, []),
        ("geoblock", {}, ["region"]),
        ("no_wallet", {}, ["wallet"]),
        ("no_approval", {}, ["approvals", "neg-risk approvals", "merge approvals"]),
        ("clock_back", {}, ["clock", "credentials"]),
        (None, {"live.wallet": "0x" + "12" * 20}, ["wallet"]),
    ],
)
async def test_the_checks_name_what_would_stop_a_first_order(tmp_path, fault, values, failed):
    async with simulated(tmp_path) as (venue, live):
        if fault:
            venue.inject(fault, ms=60_000)
        settings = make_settings(live | values)
        assert [each.name for each in await Polymarket().check_trading(settings) if each.fix] == failed
        assert not venue.orders.posts
        if fault == "geoblock":
            with pytest.raises(ConfigError, match="restricts trading from your region"):
                await Polymarket().trading_session(settings).__aenter__()


async def test_the_checks_find_a_wallet_that_could_buy_and_never_sell(tmp_path):
    async with simulated(tmp_path) as (venue, live):
        venue.inject("no_approval", variant="shares")
        failed, *_ = [each for each in await Polymarket().check_trading(make_settings(live)) if each.fix]
        assert "no approval to sell in" in failed.detail and "buy" not in failed.detail


async def test_the_checks_name_the_calls_that_approve_the_neg_risk_adapter(tmp_path):
    async with simulated(tmp_path) as (venue, live):
        venue.inject("no_approval", variant="neg_risk_adapter")
        [failed] = [each for each in await Polymarket().check_trading(make_settings(live)) if each.fix]
        assert "approve_erc20" in failed.fix and "approve_erc1155_for_all" in failed.fix


@pytest.mark.parametrize("variant", [None, "unreadable", "unknown_status"])
async def test_the_checks_read_the_wallet_s_own_rows_and_report_one_that_cannot_be_read(tmp_path, variant):
    async with simulated(tmp_path) as (venue, live):
        await Polymarket().check_trading(settings := make_settings(live))
        [address] = venue.orders.wallets
        market = next(each for each in venue.markets.values() if each.tag.label == "Weather")
        venue.set_levels(market.id, asks={"0.5": "100"})
        venue.trade_by_hand(address, market.tokens[0], "BUY", "20")
        if variant:
            venue.inject("user_row", variant=variant)
        [records] = [each for each in await Polymarket().check_trading(settings) if each.name == "records"]
        assert (records.fix is not None, "1 trades" in records.detail) == (bool(variant), True)
        assert ("cannot read 1 of" in records.detail) == bool(variant)


async def test_the_private_parts_of_the_sdk_that_we_use_are_still_there():
    """It names each one that a newer SDK has moved."""
    source = (ROOT / "libs/polybus/polymarket/trading/sdk_private.py").read_text()
    imports = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)]
    names = [f"{node.module}:{each.name}" for node in imports for each in node.names]
    names += ["polymarket:AsyncSecureClient._create", "polymarket:AsyncSecureClient._ctx"]
    moved = []
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            moved.append(name)
    assert moved == []
    others = [path for path in ROOT.glob("[ls]*/polybus/**/*.py") if path.name != "sdk_private.py"]
    assert [path.name for path in others if "polymarket._" in path.read_text()] == ["signatures.py"]  # the simulator's


async def test_every_host_of_the_sdk_points_at_the_simulator():
    config = dataclasses.asdict(sdk.environment(venue_hosts(make_settings()))._config)
    urls = [value for value in config.values() if "://" in str(value)]
    assert len(urls) == 16
    assert all(url.split("/")[2] == "127.0.0.1:9" for url in urls)
