"""The simulator's channel, the adapter and the streams, on a clock that the test moves."""

import json
from decimal import Decimal

import pytest

from polybus.discovery.inventory import Inventory
from polybus.exchange.prices import LoggedIn, PriceKey, Refused, Ticks
from polybus.polymarket.gamma_rows import read_market
from polybus.polymarket.polybolt import PolyBolt
from polybus.polymarket.scorer import PolymarketScorer
from polybus.prices.streams import PriceStreams
from polybus.sim import SimSettings, Venue
from polybus.sim.prices import PriceSocket
from polybus.wire.prices import PriceGap, PriceUpdate
from tests.recording.harness import START_US, ManualClock
from tests.support.settings import make_settings

START = START_US // 10**6
SPOT, TWAP = PriceKey("btcusd", "spot"), PriceKey("btcusd", "twap", 60)
NEXT = f"btc-updown-30s-{START + 30}"


class Rig:
    def __init__(self, seed=1, rate=0):
        self.clock, self.heard, self.settings = ManualClock(), [], make_settings()
        self.clock.advance(0.5)
        simulated = SimSettings(markets=0, rate=rate, series=("btc-updown-30s",), close_delay_secs=1, seed=seed)
        self.venue = Venue(simulated, self.clock.us / 1000)
        self.coin = self.venue.prices.coins["btcusd"]
        self.inventory = Inventory(self.settings, PolymarketScorer(self.settings))
        self.streams = PriceStreams(self._publish, self.clock, 5)
        self.streams.want([SPOT, TWAP], "sim")
        self.record()
        self.dial()

    def dial(self):
        codec = PolyBolt(self.settings, simulated=True).codec()

        def receive(frame):
            for event in codec.read(json.dumps(frame)):
                if not isinstance(event, LoggedIn):
                    self.streams.receive(event)

        self.venue.prices.sockets[:] = [socket := PriceSocket(receive)]
        for text in codec.login(), codec.subscribe(SPOT), codec.subscribe(TWAP):
            self.venue.prices.receive(socket, text)

    def run(self, secs):
        for _ in range(round(4 * secs)):
            self.clock.advance(0.25)
            self.venue.advance(self.clock.us / 1000)
            self.streams.tick()

    def record(self, slug=NEXT):
        """After reading its row again."""
        listing = read_market(self.venue.gamma.get(f"markets/slug/{slug}").body)
        self.inventory.tracked.add(listing.record.market)
        self.inventory.learn([listing], self.clock.us / 1e6)
        return self.inventory.index.listings[listing.record.market].record

    def of(self, kind, key=TWAP):
        return [message for message in self.heard if isinstance(message, kind) and message.key == key]

    def gaps(self):
        """After the one with which a stream begins."""
        return [(gap.from_ms // 1000 - START, gap.to_ms // 1000 - START, gap.reason) for gap in self.of(PriceGap)[1:]]

    def _publish(self, message):
        self.heard.append(message)
        if isinstance(message, PriceUpdate):
            self.inventory.price(message)


def test_every_tick_is_exact_and_only_a_fresh_one_is_live():
    rig = Rig()
    rig.run(10)
    for key, true in (SPOT, rig.coin.spot), (TWAP, rig.coin.twap):
        ticks = {price.seq: price for price in rig.of(PriceUpdate, key)}
        assert list(ticks) == list(range(1, 131))
        assert [Decimal(price.value) for price in ticks.values()] == [true(START + at) for at in range(-119, 11)]
        assert [price.status for price in ticks.values()] == ["stale"] * 119 + ["live"] * 11
    assert [gap.from_ms for gap in rig.of(PriceGap)] == [0]


@pytest.mark.parametrize(("secs", "gaps"), [(40, []), (150, [(0, 31, "no tick is newer than 5 s")])])
def test_a_stalled_socket_goes_stale_with_heartbeats_and_a_new_one_repairs_two_minutes(secs, gaps):
    rig = Rig()
    rig.venue.inject("price_stall", count=1)
    rig.run(4)
    assert rig.of(PriceUpdate)[-1].status == "live" and not rig.streams.is_stalled([SPOT, TWAP], 4)
    rig.run(secs - 4)
    assert rig.of(PriceUpdate)[-1].status == "stale" and rig.streams.is_stalled([SPOT, TWAP], secs)
    assert len(rig.of(PriceUpdate)) >= 120 + secs - 1
    rig.dial()
    assert rig.of(PriceUpdate)[-1].status == "live" and rig.gaps() == gaps
    held = rig.inventory.index.listings[rig.venue.market(NEXT).id].record
    assert held.price_to_beat_source == (None if gaps else "chainlink")


def test_a_price_that_never_comes_does_not_cost_the_socket():
    rig, unknown = Rig(), PriceKey("abcusd", "spot")
    rig.streams.want([SPOT, TWAP, unknown], "sim")
    rig.run(20)
    assert not rig.streams.is_stalled([SPOT, TWAP, unknown], 20) and rig.streams.is_stalled([unknown], 20)


@pytest.mark.parametrize(
    ("kind", "count", "reason"),
    [("price_skip", 1, "the venue sent none"), ("price_drop", 2, "the venue dropped frames")],
)
def test_a_missing_tick_is_a_gap(kind, count, reason):
    rig = Rig()
    rig.venue.inject(kind, count=count)
    rig.run(5)
    assert rig.gaps() == [(0, 2, reason)]


def test_repeated_lagging_and_future_ticks_are_never_live():
    rig = Rig()
    rig.venue.inject("price_stall")
    rig.run(20)
    for second in 0, 3, 10**6:
        rig.streams.receive(Ticks(TWAP, "chainlink", [(1000 * (START + second), "1")]))
    assert (rig.of(PriceUpdate)[-1].status, rig.of(PriceUpdate)[-1].event_ms) == ("stale", 1000 * (START + 3))


def test_the_price_to_beat_is_the_boundary_tick_and_then_the_venues_figure():
    rig = Rig()
    rig.run(29.5)
    assert rig.record().price_to_beat is None
    rig.run(0.5)
    record, true = rig.record(), rig.coin.twap(START + 30)
    assert (Decimal(record.price_to_beat), record.price_to_beat_source) == (true, "chainlink")
    rig.run(45)
    for record in rig.record(), rig.record():
        assert (float(record.price_to_beat), record.price_to_beat_source) == (float(true), "gamma")
    assert rig.inventory.prices_to_beat.checks == {"same": 1, "different": 0}
    assert [kind for kind, _ in rig.inventory.announcements] == ["price_to_beat", "price_to_beat", "closed"]


def test_a_window_that_is_listed_late_gets_its_tick():
    rig = Rig()
    assert Decimal(rig.record(f"btc-updown-30s-{START}").price_to_beat) == rig.coin.twap(START)


def test_a_missed_boundary_tick_leaves_it_unknown_until_the_venue_says():
    rig = Rig()
    rig.venue.inject("price_skip", after=29, count=1)
    rig.run(45)
    rig.dial()
    assert rig.gaps() == [(29, 31, "the venue sent none")] and rig.record().price_to_beat is None
    rig.run(30)
    assert rig.record().price_to_beat_source == "gamma"


def test_a_difference_from_the_venue_is_counted_and_the_venue_wins():
    rig = Rig()
    rig.venue.inject("wrong_price_to_beat")
    rig.run(75)
    assert float(rig.record().price_to_beat) == float(rig.coin.twap(START + 30) + 1)
    assert rig.inventory.prices_to_beat.checks == {"same": 0, "different": 1}


def test_another_providers_price_is_named_and_opens_no_window():
    rig = Rig()
    before = rig.of(PriceUpdate)[-1]
    rig.venue.inject("price_fallback")
    rig.dial()
    rig.run(35)
    after = rig.of(PriceUpdate)[-1]
    assert (after.provider, after.status) == ("binance", "live") and after.epoch > before.epoch
    assert all(price.provider == "binance" for price in rig.of(PriceUpdate) if price.event_ms > before.event_ms)
    assert "changed the provider" in rig.gaps()[0][2] and rig.record().price_to_beat is None


@pytest.mark.parametrize("stated_by", ["market", "event", "an earlier row"])
def test_chainlinks_tick_is_not_the_price_to_beat_of_a_window_that_resolves_by_binance(stated_by):
    rig, source = Rig(), "https://www.binance.com/en/trade/BTC_USDT"
    row = rig.venue.gamma.get(f"markets/slug/{NEXT}").json() | {"resolutionSource": ""}
    of_market = row | {"resolutionSource": source}
    of_event = row | {"events": [row["events"][0] | {"resolutionSource": source}]}
    for each in {"market": [of_market], "event": [of_event], "an earlier row": [of_market, row]}[stated_by]:
        rig.inventory.learn([read_market(json.dumps(each).encode())], START)
    rig.run(32)
    record = rig.inventory.index.listings[row["conditionId"]].record
    assert (record.resolution_source, record.twap_secs, record.price_to_beat) == (source, None, None)


def test_a_refused_login_is_the_reason():
    rig = Rig()
    rig.venue.inject("price_login")
    rig.dial()
    assert any("refuses the credentials" in (price.reason or "") for price in rig.of(PriceUpdate))
    rig.streams.receive(Refused(SPOT, "no"))
    assert [price.reason == "no" for price in rig.streams.prices.values()] == [True, False]


@pytest.mark.parametrize("seed", range(6))
def test_the_simulators_books_and_results_follow_its_price(seed):
    rig = Rig(seed, rate=200)
    market = rig.venue.market(NEXT)
    rig.run(62)
    is_up = rig.coin.twap(START + 60) >= rig.coin.twap(START + 30)
    bids, _ = rig.venue.truth(NEXT).books[market.tokens[0]]
    assert abs(float(bids[0][0]) - is_up) < 0.1
    rig.run(15)
    record = rig.record()
    assert record.winner == market.tokens[0 if is_up else 1]
    assert (record.underlying, record.twap_secs, record.rebate_rate) == ("btcusd", 60, "0.2")
    assert (record.reward_min_size, record.reward_max_spread) == ("50", "0.045") and record.resolution_source
    assert record.reward_daily_rate == "1000"


@pytest.mark.parametrize("open_secs", [0, 630, 3000])
def test_a_window_that_opened_long_before_the_simulator_started_has_a_price_to_beat(open_secs):
    venue = Venue(SimSettings(markets=0, rate=0, series=("btc-updown-1h",)), 1000 * (START + open_secs))
    assert 64_000 < venue.market(f"btc-updown-1h-{START}").event.price_to_beat < 66_000
