"""A trading engine on made-up books, with a clock that the test moves."""

from decimal import Decimal
from itertools import count

import msgspec
from msgspec.structs import replace

from polybus.runtime.config.trading import TraderSettings
from polybus.trading.engine import TradingEngine
from polybus.trading.entries import Entry
from polybus.trading.journal import Journal
from polybus.trading.ledger import Ledger
from polybus.trading.report import account_report, ledger_report, midpoint
from polybus.trading.risk import Conditions
from polybus.trading.state import LedgerState
from polybus.wire.accounts import AccountUpdate, CancelOrders, OpenAccount, PlaceOrder
from polybus.wire.books import Trade
from polybus.wire.orders import LedgerRequest
from tests.support.arbitrage import START_US, opportunity


def place_request(view, side, size, price, *, outcome="Yes", account="bot", client_id="1", **fields):
    token = next(each.token for each in view.record.outcomes if each.name == outcome)
    size = None if size is None else Decimal(size)
    about = {"account": account, "client_id": client_id, "market": view.record.market, "token": token}
    return PlaceOrder(**about, side=side, size=size, price=Decimal(price), **fields)


class FakeExecutor:
    """Notes what it is asked, and leaves the reports to the test."""

    def __init__(self, *, signs=False):
        self.signs, self.why_not = signs, None
        self.submitted, self.cancelled, self.inherited = [], [], []

    def __call__(self, report):
        self.report = report
        return self

    def refusal(self, record, source):
        return self.why_not

    def prepare(self, order, record):
        return not self.signs

    def submit(self, order, record, signed):
        self.submitted.append(order)

    def cancel(self, orders):
        self.cancelled += orders

    def reconcile(self, orders):
        self.inherited += orders


class Harness:
    """`sent` has the messages of `pm.v1.order`, and `updates` those of accounts. Entries are stored while `stores`."""

    def __init__(self, *views, live=None, **settings):
        self.settings, self.live = TraderSettings(**settings), live
        self.sent, self.updates, self.entries = [], [], []
        self.views, self.at_us = {view.record.market: view for view in views}, START_US
        self.health, self.stores, self.leading = Conditions(0), True, True
        self._ids = count(1)
        self._start(Ledger(self.settings.history))

    def now_us(self):
        return self.at_us

    def conditions(self):
        return self.health

    def leads(self):
        return self.leading

    def book(self, market):
        return self.views.get(market)

    def commit(self):
        self.engine.advance()
        while self.stores and self.journal.unstored:
            self.entries += map(msgspec.json.encode, self.journal.unstored)
            self.journal.mark_stored(self.journal.length)
            self.engine.advance()

    def wait(self, ms=250):
        end_us = self.at_us + ms * 1000
        self.commit()
        while self.engine.due_us <= end_us:
            self.at_us = max(self.at_us, self.engine.due_us)
            self.commit()
        self.at_us = end_us
        return self.sent[-1] if self.sent else None

    def restart(self):
        """From the stored entries, by way of a snapshot."""
        ledger = Ledger(self.settings.history)
        for entry in self.entries:
            ledger.apply(msgspec.json.decode(entry, type=Entry))
        self._start(
            Ledger(self.settings.history, msgspec.json.decode(msgspec.json.encode(ledger.state), type=LedgerState))
        )

    def quote(self, view, **asks):
        self.engine.paper.observe(view.record.market, view.quote(**asks))
        self.commit()

    def print_trade(self, view, side, size, price, outcome="Yes"):
        token = next(each.token for each in view.record.outcomes if each.name == outcome)
        at_ms = self.at_us // 1000
        self.engine.paper.traded(Trade("sim", "id", view.record.market, token, outcome, price, size, side, at_ms, 0))
        self.commit()

    def open(self, account="bot", cancel_after_secs=None, **fields):
        self.engine.open_account(OpenAccount(account=account, cancel_after_secs=cancel_after_secs, **fields))
        self.commit()
        return self

    def place(self, view, *args, **fields):
        """Returns the order's id."""
        request = place_request(view, *args, **{"client_id": str(next(self._ids))} | fields)
        order = self.engine.place(request, view.record)
        self.commit()
        return order.id

    def cancel(self, order):
        account, _, client_id = order.partition("/")
        self.engine.cancel(CancelOrders(account=account, client_id=client_id))
        self.commit()

    def order(self, name):
        return self.ledger.find(name).order

    def outcome(self, name):
        order = self.order(name)
        return order.state, order.reason, order.filled

    def account(self, name="bot"):
        return account_report(self.ledger, name, lambda market, token: midpoint(self.book(market), token), 200)

    def consider(self, found):
        self.engine.baskets.consider(found)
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
        self.manager.resolve(record)
        self.commit()

    def report(self, max_bytes=10**6, **fields):
        request = LedgerRequest(**fields)
        return ledger_report(self.ledger, self.manager.risk[request.mode], request, self.at_us, max_bytes)

    def start_engine(self, journal):
        self.ledger, self.journal = journal.ledger, journal
        self.engine = TradingEngine(journal, self.settings, self, self.live)
        self.manager = self.engine.manager
        return self.engine

    def announce(self, message):
        (self.updates if isinstance(message, AccountUpdate) else self.sent).append(message)

    def _start(self, ledger):
        self.start_engine(Journal(ledger, self.announce))
        self.commit()
