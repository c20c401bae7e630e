"""The executor and the real SDK, against the simulator over HTTP."""

import asyncio
import contextlib
import dataclasses
import itertools
import time
from decimal import Decimal

import msgspec
import pytest
import pytest_asyncio

from polybus.exchange.executor import Discrepancy, Matched, MatchFailed, Signed, StateChanged
from polybus.polymarket.exchange import Polymarket
from polybus.polymarket.trading import sdk
from polybus.polymarket.trading.hosts import venue_hosts
from polybus.runtime.config import ConfigError
from polybus.sim import SimSettings
from polybus.sim.server import serve
from polybus.wire.accounts import FINAL_STATES
from tests.live.orders import new_order, record_of
from tests.live.rig import live_values
from tests.support.settings import make_settings, venue_urls
from tests.support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="module")
QUIET = SimSettings(markets=24, rate=0, v2_every=3, settlement_ms=20, series=("btc-updown-4h",))


class Rig:
    """Stands in for the order manager."""

    def __init__(self, venue, session):
        self.venue, self.session, self.reports, self.names = venue, session, [], itertools.count()
        self.executor = session.executor(self.reports.append, dict)
        self.wallet = venue.orders.wallet(session.sdk.wallet)
        self.markets = list(venue.markets.values())

    def market(self, wanted=lambda market: market.tag.label == "Weather" and market.version == "v1"):
        market = next(filter(wanted, self.markets))
        self.venue.set_levels(market.id, {"0.4": "100"}, {"0.5": "10", "0.52": "100"}, replace=True)
        return market

    def of(self, order, kind):
        return [each for each in self.reports if isinstance(each, kind) and each.order == order.id]

    def states(self, order):
        return [each.state for each in self.of(order, StateChanged)]

    async def sign(self, market, **fields):
        order = new_order(market, str(next(self.names)), time.time(), **fields)
        assert not self.executor.prepare(order, record_of(market))
        return order, (await until(lambda: self.of(order, Signed)))[0]

    async def place(self, market, **fields):
        await until(lambda: not self.executor.refusal(record_of(market), "sim"))
        order, signed = await self.sign(market, **fields)
        self.executor.submit(order, record_of(market), signed)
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
    fills = rig.of(order, Matched)
    assert [(str(fill.price), fill.size) for fill in fills] == [("0.5", 10), ("0.52", 5)]
    await until(lambda: not rig.wallet.unsettled)
    assert before - rig.wallet.cash == sum(fill.price * fill.size + fill.fee for fill in fills)
    assert order.venue_id in rig.venue.orders.orders
    assert not [each for each in rig.reports if isinstance(each, Discrepancy)]


async def test_a_fill_or_kill_buy_spends_its_amount_and_the_shares_can_be_sold(rig):
    market = rig.market()
    bought = await rig.place(market, price="0.52", size="10", amount=Decimal("5.2"), time_in_force="FOK")
    assert await rig.end(bought) == "filled"
    assert sum(fill.size for fill in rig.of(bought, Matched)) == Decimal("10.384615")
    await until(lambda: not rig.wallet.unsettled)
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
    assert [(str(fill.price), fill.size, fill.fee, fill.maker) for fill in rig.of(order, Matched)] == [
        ("0.45", 7, 0, True)
    ]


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
    await until(lambda: len(rig.of(order, Matched)) == 2)
    assert [type(each) for each in rig.of(order, Matched | MatchFailed)] == [Matched, MatchFailed, Matched]


@pytest.mark.parametrize("mode", ["restarting", "cancel_only", "disabled", "rate_limited", "post_only"])
async def test_nothing_more_is_sent_in_a_mode_that_forbids_it(rig, mode):
    rig.venue.inject("restriction", variant=mode)
    market = rig.market()
    assert await rig.end(await rig.place(market, price="0.41", size="10")) == "rejected"
    second, signed = await rig.sign(market, price="0.41", size="10")
    rig.executor.submit(second, record_of(market), signed)
    assert rig.states(second) == ["rejected"]
    assert signed.venue_id not in rig.venue.orders.posts
    if mode == "post_only":
        allowed = await rig.place(market, price="0.41", size="10", post_only=True)
        await until(lambda: rig.states(allowed) == ["open"])


async def test_the_simulator_checks_signatures_and_refuses_a_repeat(rig):
    session = rig.session
    _, signed = await rig.sign(rig.market(), price="0.41", size="10")
    altered = msgspec.json.encode(msgspec.json.decode(signed.payload) | {"maker_amount": 4_200_000}).decode()
    with pytest.raises(Exception, match="invalid signature"):
        await session.sdk.post(Signed(signed.order, signed.venue_id, altered))
    assert (await session.sdk.post(signed)).venue_id == signed.venue_id
    with pytest.raises(Exception, match="Duplicated") as repeat:
        await session.sdk.post(signed)
    assert not sdk.failure(repeat.value).certain
    del rig.venue.orders.posts[signed.venue_id]
    headers = {"POLY_API_KEY": session.sdk.auth["apiKey"], "POLY_PASSPHRASE": session.sdk.auth["passphrase"]}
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
    key, orders = rig.session.sdk.auth["apiKey"], rig.venue.orders
    earlier = orders.heartbeat(key, orders._heartbeats.get(key, ""))
    await rig.place(rig.market(), price="0.41", size="10")
    await until(lambda: orders._heartbeats[key] != earlier)


async def test_a_batch_is_answered_order_by_order(rig):
    signed = [(await rig.sign(rig.market(), price="0.41", size=size))[1] for size in ("10", "1")]
    batch = [sdk.SignedOrder(**msgspec.json.decode(each.payload)) for each in signed]
    accepted, refused = await rig.session.sdk._client.post_orders(batch)
    assert accepted.order_id == signed[0].venue_id
    assert "lower than the minimum" in refused.message


async def test_winning_shares_are_shown_as_ready_to_redeem(rig):
    market = rig.market(lambda market: market.tag.label == "Science" and not market.neg_risk)
    rig.venue.transfer(rig.wallet.address, "12.5", market.tokens[0])
    rig.venue.resolve(market.id, 0)
    [ready] = await rig.session.sdk.redeemable()
    assert (ready.slug, ready.size, ready.value) == (market.slug, Decimal("12.5"), Decimal("12.5"))


async def test_other_prices_than_the_venues_own_are_refused(rig):
    record = record_of(rig.market())
    assert "'replay'" in rig.executor.refusal(record, "replay")
    assert "'venue'" in rig.executor.refusal(msgspec.structs.replace(record, source="venue"), "sim")


@pytest.mark.parametrize(
    ("fault", "values", "failed"),
    [
        (None, {}, []),
        ("geoblock", {}, ["region"]),
        ("no_wallet", {}, ["wallet"]),
        ("no_approval", {}, ["approvals"]),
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
        [failed] = [each for each in await Polymarket().check_trading(make_settings(live)) if each.fix]
        assert "no approval to sell in" in failed.detail and "buy" not in failed.detail


async def test_every_host_of_the_sdk_points_at_the_simulator():
    config = dataclasses.asdict(sdk.environment(venue_hosts(make_settings()))._config)
    urls = [value for value in config.values() if "://" in str(value)]
    assert len(urls) == 16
    assert all(url.split("/")[2] == "127.0.0.1:9" for url in urls)
