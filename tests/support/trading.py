"""A trading system on made-up books, with a clock that the test moves."""

from decimal import Decimal
from itertools import count

import msgspec
import pytest
from msgspec.structs import replace

from polybus.exchange.executor import Balances, FillReport, Refusal, Signed
from polybus.runtime.config.live import LiveSettings
from polybus.runtime.config.trading import AccountSettings, TraderSettings
from polybus.trading.alerts import alerts
from polybus.trading.core.context import Conditions, midpoint
from polybus.trading.core.entries import WalletChosen
from polybus.trading.ledgers import Journals, Ledgers, LedgersSnapshot, StoredEntry
from polybus.trading.report import account_report, ledger_report, switch
from polybus.trading.settings import TradingSettings
from polybus.trading.system import TradingSystem
from polybus.wire.accounts import AccountUpdate, CancelOrders, Convert, OpenAccount, PlaceOrder
from polybus.wire.books import TradeMessage
from polybus.wire.errors import RequestError
from polybus.wire.orders import LedgerRequest
from tests.support.arbitrage import START_US, opportunity


def place_request(view, side, size, price, *, outcome="Yes", account="bot", client_id="1", **fields):
    token = next(each.token for each in view.record.outcomes if each.name == outcome)
    size = None if size is None else Decimal(size)
    about = {"account": account, "client_id": client_id, "market": view.record.market, "token": token}
    return PlaceOrder(**about, side=side, size=size, price=Decimal(price), **fields)


def live_settings(accounts=("bot",), strategies=(), **fields):
    limits = {"max_trade_cost": 500, "max_event_cost": 500, "max_total_cost": 500, "max_daily_loss": 60}
    return LiveSettings(enabled=True, accounts=accounts, strategies=strategies, **limits | fields)


def fill_report(order, size, name="f1", price="0.4", status="matched"):
    return FillReport(order, name, status, Decimal(price), Decimal(size), Decimal(0), maker=True)


def refusal(harness, *args, **fields):
    """The code with which an order is refused. That must change nothing."""
    harness.commit()
    before = harness.queue.length
    with pytest.raises(RequestError) as caught:
        harness.place(*args, **fields)
    assert harness.queue.length == before
    return caught.value.code


class FakeTransactions:
    """Notes what is sent, and takes one at a time."""

    valid_secs = 600

    def __init__(self):
        self.why_not, self.sent, self.under_way, self.asked_for_splits = None, [], set(), False

    def refusal(self, source=None):
        return self.why_not

    def is_ready(self):
        return not self.under_way

    def send(self, transaction, may_send):
        self.sent.append(transaction)
        self.under_way.add(transaction.id)
        self.may_send = may_send

    def adopt(self, transaction_id, venue_id):
        self.under_way.add(transaction_id)

    def forget(self, transaction_id):
        self.under_way.discard(transaction_id)

    def read_splits(self):
        self.asked_for_splits = True


class FakeExecutor:
    """Notes what it is asked, and leaves the reports to the test. It signs at once, unless it is told to wait."""

    max_batch, shows_in_book = None, True

    def __init__(self):
        self.signs_late, self.why_not = False, None
        self.transactions = FakeTransactions()
        self.submitted, self.cancelled, self.inherited, self.tokens_asked = [], [], [], []

    def __call__(self, report):
        self.report = report
        return self

    def refusal(self, batch):
        return self.why_not and Refusal("venue_unavailable", self.why_not)

    def blocks(self):
        return []

    def prepare(self, order, record):
        if not self.signs_late:
            self.report(Signed(order.id, f"hash of {order.id}", "{}"))
        return False

    def submit(self, batch, last_check):
        self.submitted += [each.order for each in batch]
        self.last_check = last_check

    def cancel(self, orders):
        self.cancelled += orders

    def adopt(self, orders):
        self.inherited += orders

    def read_wallet(self, tokens, *, at_once):
        self.tokens_asked = tokens

    def show_wallet(self, cash, shares=None):
        self.report(Balances(0, Decimal(cash), {token: Decimal(size) for token, size in (shares or {}).items()}))


class Harness:
    """`sent` has the messages of `pm.v1.order`, and `updates` those of accounts. Entries are stored while `stores`."""

    def __init__(self, *views, live=None, venue=None, accounts=None, **settings):
        """`live` are the live settings, and `accounts` has each account's own as a dictionary."""
        self.trader, self.live, self.venue = TraderSettings(**settings), live, venue
        self.accounts = accounts or {}
        self.sent, self.updates, self.entries = [], [], []
        self.views, self.at_us = {view.record.market: view for view in views}, START_US
        self.health, self.stores, self.leading = Conditions(0), True, True
        self._ids = count(1)
        self._start(Ledgers(self.trader.history))

    def now_us(self):
        return self.at_us

    def conditions(self):
        return self.health

    def leads(self):
        return self.leading

    def book(self, market):
        return self.views.get(market)

    def commit(self):
        self.system.advance()
        while self.stores and self.queue.unstored:
            self.entries += map(msgspec.json.encode, self.queue.unstored)
            self.queue.mark_stored(self.queue.length)
            self.system.advance()

    def wait(self, ms=250):
        end_us = self.at_us + ms * 1000
        self.commit()
        while self.system.due_us <= end_us:
            self.at_us = max(self.at_us, self.system.due_us)
            self.commit()
        self.at_us = end_us
        self.commit()
        return self.sent[-1] if self.sent else None

    def restart(self):
        """From the stored entries, by way of a snapshot."""
        ledgers = Ledgers(self.trader.history)
        for entry in self.entries:
            ledgers.apply(msgspec.json.decode(entry, type=StoredEntry))
        snapshot = msgspec.json.decode(msgspec.json.encode(ledgers.snapshot), type=LedgersSnapshot)
        self._start(Ledgers(self.trader.history, snapshot))

    def with_wallet(self, cash):
        self.system.journals.of["live"].append(WalletChosen("venue", "0xwallet"))
        self.venue.show_wallet(cash)
        self.commit()
        return self

    def quote(self, view, **asks):
        self.system.paper_executor.observe(view.record.market, view.quote(**asks))
        self.commit()

    def print_trade(self, view, side, size, price, outcome="Yes"):
        token = next(each.token for each in view.record.outcomes if each.name == outcome)
        at_ms = self.at_us // 1000
        self.system.paper_executor.traded(
            TradeMessage("sim", "id", view.record.market, token, outcome, price, size, side, at_ms, 0)
        )
        self.commit()

    def open(self, account="bot", cancel_after_secs=None, **fields):
        self.note = self.system.open_account(
            OpenAccount(account=account, cancel_after_secs=cancel_after_secs, **fields)
        )
        self.commit()
        return self

    def place(self, view, *args, **fields):
        """Returns the order's id."""
        return self.place_batch((view, *args, fields))[0]

    def place_batch(self, *orders):
        """Each is the arguments of `place`, with its keywords as a last dictionary. Returns their ids."""
        requests = [place_request(*args, **{"client_id": str(next(self._ids))} | fields) for *args, fields in orders]
        batch = replace(requests[0].as_batch(), orders=[each.as_batch().orders[0] for each in requests])
        placed = self.system.bots_engine(batch.account).place(batch, [view.record for view, *_ in orders])
        self.commit()
        return [order.id for order in placed]

    def convert(self, kind, view, size=None, account="bot", **fields):
        """Returns the conversion's id."""
        size, fields = size and Decimal(size), {"client_id": str(next(self._ids))} | fields
        request = Convert(account=account, market=view.record.market, size=size, **fields)
        conversion = self.system.bots_engine(account).convert(kind, request, view.record)
        self.commit()
        return conversion.id

    def conversion(self, name):
        return self.system.engine_of(name.partition("/")[0]).ledger.conversions.find(name).conversion

    def cancel(self, order):
        account, _, client_id = order.partition("/")
        self.system.engine_of(account).cancel(CancelOrders(account=account, client_id=client_id))
        self.commit()

    def order(self, name):
        return self.system.engine_of(name.partition("/")[0]).ledger.find(name).order

    def outcome(self, name):
        order = self.order(name)
        return order.state, order.reason, order.filled

    def account(self, name="bot"):
        engine = self.system.engine_of(name)
        return account_report(engine, name, lambda market, token: midpoint(self.book(market), token), 200)

    def alerts(self):
        return alerts(self.system)

    def switch(self, account=None):
        return switch(self.ledgers, self.system.settings, account)

    def consider(self, found):
        self.system.baskets.consider(found)
        self.commit()

    def found(self, views):
        self.at_us += 1
        self.views |= {view.record.market: view for view in views}
        return opportunity(views, self.at_us)

    def offer(self, views):
        """An opportunity that opens and vanishes. Returns the decision."""
        self.consider(found := self.found(views))
        self.consider(replace(found, type="closed", reason="gone"))
        return self.sent[-1] if self.sent else None

    def trade(self, views):
        self.offer(views)
        return self.wait()

    def resolve(self, view, outcome):
        self.settle(replace(view.record, winner=view.record.tokens[outcome == "No"]))

    def settle(self, record):
        self.system.resolve(record)
        self.commit()

    def report(self, max_bytes=10**6, **fields):
        return ledger_report(self.ledgers, self.system.settings, LedgerRequest(**fields), max_bytes)

    def start_system(self, journals):
        self.ledgers, self.queue = journals.ledgers, journals.queue
        accounts = {name: AccountSettings(**fields) for name, fields in self.accounts.items()}
        settings = TradingSettings(self.trader, self.live, accounts)
        self.system = TradingSystem(journals, settings, self, self.venue if self.live else None)
        return self.system

    def announce(self, message):
        (self.updates if isinstance(message, AccountUpdate) else self.sent).append(message)

    def _start(self, ledgers):
        self.start_system(Journals(ledgers, self.announce))
        self.commit()
