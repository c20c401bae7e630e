import json
import sys
import time

import msgspec
import pytest

from polybus.runtime.config import ConfigError
from polybus.runtime.service.metrics import Metrics
from polybus.wire.arb import Opportunity
from polybus.wire.books import Snapshot, Status, TradeMessage, Update
from polybus.worker.extensions import Extensions
from tests.support.arbitrage import START_US, View, event
from tests.support.settings import make_settings

HERE = "tests.worker.test_extensions"
HEAD = "sim", "0x1", 1, 1, "live", 0, 0, 0


class Clock:
    secs = 0.0

    def now(self):
        return Clock.secs

    def wall_us(self):
        return START_US + int(Clock.secs * 1e6)


class Scripted:
    """Does whatever the test has set."""

    act = None

    def on_start(self, publish):
        self.publish = publish

    def on_price_change(self, view, update):
        Scripted.act(self)


class Counting:
    def on_start(self, publish):
        for name in ("on_snapshot", "on_price_change", "on_status", "on_trade", "on_removed"):
            setattr(self, name, lambda *args, name=name: publish(f"mine.{name}", b""))


class Asynchronous:
    async def on_trade(self, trade):
        raise AssertionError("never loaded")


class Broken:
    name, scope = "broken", "market"

    def screen(self, view, usable):
        return usable

    def find(self, views):
        return "buy everything"


class Rig:
    def __init__(self, values=None):
        self.sent, self.metrics = [], Metrics()
        settings = make_settings({"strategies.confirm_ms": 0} | (values or {}))
        self.extensions = Extensions(settings, lambda *message: self.sent.append(message), Clock(), self.metrics)

    def update(self, times=1):
        for _ in range(times):
            self.extensions.published(View(1), Update(*HEAD, []))

    def state(self, name=f"{HERE}:Scripted"):
        return self.extensions.stats()["user_code"][name]


@pytest.fixture(autouse=True)
def starvation(monkeypatch):
    """What the test's clock counts as waiting for a CPU."""
    waits = []
    monkeypatch.setattr("polybus.worker.guard.starved_secs", lambda: sum(waits))
    return waits


def scripted(act, values=None):
    Scripted.act = act
    return Rig({"handlers.classes": f"{HERE}:Scripted,{HERE}:Counting"} | (values or {}))


def taking(secs):
    def act(handler):
        Clock.secs += secs

    return act


def trade(view, size):
    return TradeMessage("sim", "id", view.record.market, view.record.tokens[0], "Yes", "0.5", size, "BUY", 0, 0)


def test_opportunities_are_published_repeated_and_counted():
    rig, views = Rig(), event("no", "0.4", "0.5")
    rig.extensions.changed(views, 123)
    assert b'polybus_arb_open{strategy="no_basket"} 1.0' in rig.metrics.render()
    Clock.secs += 1.1
    rig.extensions.tick()
    rig.extensions.removed(views[0])
    sent = [(subject, msgspec.json.decode(payload, type=Opportunity)) for subject, payload in rig.sent]
    assert [(subject, each.type, each.recv_us) for subject, each in sent] == [
        ("pm.v1.arb.race", kind, 123) for kind in ("opened", "changed", "closed")
    ]
    assert not rig.extensions.wants_trades


def test_each_message_reaches_its_method():
    rig, view = Rig({"handlers.classes": f"{HERE}:Counting"}), View(1)
    for message in (Snapshot(*HEAD, []), Update(*HEAD, []), Status(*HEAD)):
        rig.extensions.published(view, message)
    rig.extensions.trade(trade(view, "1"))
    rig.extensions.removed(view)
    assert [subject[8:] for subject, _ in rig.sent] == ["snapshot", "price_change", "status", "trade", "removed"]
    assert rig.extensions.wants_trades


@pytest.mark.parametrize(
    "act",
    [
        lambda handler: 1 / 0,
        lambda handler: sys.exit(1),
        lambda handler: handler.publish("pm.v1.book.a.b", b"{}"),
        lambda handler: handler.publish("polybus.feed.1", b"{}"),
        lambda handler: handler.publish("mine.a b\r\n", b"{}"),
        lambda handler: handler.publish("mine.text", "not bytes"),
        lambda handler: handler.publish("mine.large", bytes(1_000_001)),
    ],
)
def test_a_handler_that_raises_is_counted_logged_and_disabled_and_the_rest_goes_on(act, caplog):
    rig = scripted(act)
    rig.update(25)
    assert rig.state() == {"calls": 10, "faults": {"error": 10, "slow": 0}, "disabled": True}
    assert [subject for subject, _ in rig.sent] == ["mine.on_price_change"] * 25
    assert rig.extensions.alerts() == [f"{HERE}:Scripted is disabled after repeated faults"]
    assert f'polybus_handler_disabled{{handler="{HERE}:Scripted"}} 1.0'.encode() in rig.metrics.render()
    assert "user code raised" in caplog.text


def test_rare_faults_are_forgiven():
    rig = scripted(lambda handler: 1 / 0)
    for _ in range(30):
        Clock.secs += 7
        rig.update()
    assert (rig.state()["calls"], rig.state()["disabled"]) == (30, False)


@pytest.mark.parametrize(("secs", "calls"), [(0.021, 10), (0.45, 2), (0.015, 170)])
def test_a_slow_handler_is_disabled(secs, calls):
    rig = scripted(taking(secs))
    rig.update(400)
    assert rig.state()["disabled"]
    assert calls <= rig.state()["calls"] <= calls * 1.5


def test_a_handler_is_not_blamed_for_a_busy_host(starvation):
    def preempted(handler):
        Clock.secs += 0.08
        starvation.append(0.079)

    rig = scripted(preempted)
    rig.update(100)
    assert rig.state() == {"calls": 100, "faults": {"error": 0, "slow": 0}, "disabled": False}


def spin(handler):
    while True:
        try:
            sum(range(1000))
        except Exception:
            continue


@pytest.mark.parametrize("act", [spin, lambda handler: time.sleep(3600)])
def test_a_handler_that_never_returns_is_interrupted(act):
    rig = scripted(act, {"handlers.interrupt_ms": 20, "handlers.max_faults": 2})
    rig.update(3)
    assert (rig.state()["calls"], rig.state()["disabled"], len(rig.sent)) == (2, True, 3)


def test_a_broken_strategy_is_disabled_and_the_others_go_on():
    rig = Rig({"strategies.enabled": f"{HERE}:Broken,no_basket"})
    rig.extensions.changed([View(number) for number in range(10, 30)], 0)
    rig.extensions.changed(event("no", "0.4", "0.5"), 0)
    assert (rig.state("broken")["disabled"], len(rig.sent)) == (True, 1)


def test_a_failure_of_the_engine_is_an_alert_and_no_exception():
    rig, views = Rig(), event("no", "0.4", "0.5", min_order_size="five")
    rig.extensions.changed(views, 0)
    rig.extensions.changed(event("no", "0.4", "0.5", name="sound", first=10), 0)
    assert [subject for subject, _ in rig.sent] == ["pm.v1.arb.sound"]
    assert rig.extensions.alerts() == ["a strategy failed; the worker's log says why"]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("handlers.classes", "no_such_module:Class", "No module named"),
        ("handlers.classes", "json:Missing", "Missing"),
        ("handlers.classes", "json.JSONDecoder", "module:Class"),
        ("handlers.classes", "json:JSONDecoder", "has none of on_snapshot"),
        ("handlers.classes", f"{HERE}:Asynchronous", "must not be async"),
        ("strategies.enabled", "no_baskets", "unknown strategy 'no_baskets'"),
        ("strategies.enabled", "pair,pair", "two strategies"),
        ("strategies.enabled", f"{HERE}:Counting", "needs a `name`"),
    ],
)
def test_a_class_that_cannot_be_used_stops_the_start(key, value, message):
    with pytest.raises(ConfigError, match=f"^{key}: .*{message}"):
        Rig({key: value})


def test_the_example_handler():
    rig, view = Rig({"handlers.classes": "examples.large_trades:LargeTrades"}), View(1, {"0.6": "9"}, {"0.5": "7"})
    rig.extensions.published(view, Snapshot(*HEAD, []))
    for size in ("199", None, "200"):
        rig.extensions.trade(trade(view, size))
    view.status = "stale"
    rig.extensions.published(view, Status(*HEAD))
    rig.extensions.trade(trade(view, "500"))
    assert [(subject, json.loads(payload)) for subject, payload in rig.sent] == [
        (
            "mine.large_trades.event-1",
            {"slug": "market-1", "dollars": "100.0", "bid": ["0.5", "7"], "ask": ["0.6", "9"]},
        )
    ]


def test_the_example_strategy():
    rig, views = Rig({"strategies.enabled": "examples.own_strategy:TwoFavourites"}), event("no", "0.4", "0.9", "0.5")
    rig.extensions.changed(views, 0)
    rig.extensions.changed([views[0].quote(no={"0.5": "100"})], 0)
    opened, closed = (msgspec.json.decode(payload, type=Opportunity) for _, payload in rig.sent)
    assert (opened.strategy, opened.profit, closed.reason) == ("two_favourites", "10", "gone")
    assert [leg.token for leg in opened.legs] == ["102", "302"]
