"""A trader in virtual time: the production system, tracker and reader, on the schedule's network."""

from decimal import Decimal

import msgspec

from polybus.book import Book
from polybus.exchange.executor import Refusal, Signed
from polybus.polymarket.trading import relayer_reading
from polybus.polymarket.trading.availability import MAX_BATCH
from polybus.polymarket.trading.messages import AccountSnapshot, Cancel, Failed, Heartbeat, Read
from polybus.polymarket.trading.reading import VenueReader
from polybus.polymarket.trading.refusals import failure
from polybus.polymarket.trading.relayer_messages import NotSent, Submitted
from polybus.polymarket.trading.tracker import OrderTracker
from polybus.polymarket.trading.transaction_tracker import ReadStatus, Submit, TransactionTracker
from polybus.sim.book import ONE
from polybus.sim.chain import SimCall
from polybus.sim.wallets import OrderRefused, UserOrder
from polybus.trader.live import choose_wallet
from polybus.trading.core.context import Conditions
from polybus.trading.ledgers import Journals, Ledgers, LedgersSnapshot, StoredEntry
from polybus.trading.system import TradingSystem
from polybus.wire.accounts import Block

KEY = "api key"
_decode_entry = msgspec.json.Decoder(StoredEntry).decode


def stored_ledgers(world):
    ledgers = Ledgers(10, msgspec.json.decode(world.snapshot, type=LedgersSnapshot))
    for entry in world.stored:
        ledgers.apply(_decode_entry(entry))
    return ledgers


class TrueBook:
    """The venue's own, as it is when it is read."""

    source, epoch, seq = "sim", 1, 1

    def __init__(self, venue, market, event_ms):
        self._venue, self._market, self.event_ms = venue, market, event_ms
        self.status = "live" if market.winner is None else "closed"

    @property
    def books(self):
        return {token: Book(*depth) for token, depth in self._venue.truth(self._market.id).books.items()}


class ScheduledTrader:
    """One process, from its start to its death. It is its system's context, and its live executor."""

    max_batch, shows_in_book = MAX_BATCH, True

    def __init__(self, world):
        self.world, self.alive, self.heartbeat_id, self.reader = world, True, "", VenueReader()
        self.ledgers = stored_ledgers(world)
        world.snapshot, world.stored = msgspec.json.encode(self.ledgers.snapshot), []
        self.journals = Journals(self.ledgers, world.announced.append)
        self.system = TradingSystem(self.journals, world.settings, self, self._executor)
        self.engine = self.system.engines["live"]
        self._connect()

    # The context

    def now_us(self):
        return int(self.world.network.now * 1000)

    @property
    def now(self):
        return self.world.network.now / 1000

    def conditions(self):
        return Conditions(0)

    def leads(self):
        return self.alive

    def book(self, market):
        if paper := self.world.paper_views.get(market):
            return paper
        return TrueBook(self.world.venue, self.world.markets[market], self.now_us() // 1000)

    def step(self):
        queue = self.journals.queue
        if self.world.random.random() < 0.8:
            self.world.stored += map(msgspec.json.encode, queue.unstored)
            queue.mark_stored(queue.length)
        self.system.advance()
        for request in self.tracker.due(self.now):
            self._carry_out(request)
        for request in self.transactions.due():
            self._ask_relayer(request)

    def die(self):
        self.alive = False
        self.world.venue.orders.listeners.clear()

    # The executor

    def _executor(self, report):
        choose_wallet(self.journals.of["live"], "simulator", self.world.wallet.address)
        self.report = report
        self.tracker = OrderTracker(self.world.settings.live, report, self.world.wallet.address, self.now)
        self.transactions = TransactionTracker(report, lambda: self.now, "sim", self.world.no_relayer)
        return self

    def refusal(self, batch):
        why = self.tracker.refusal([each.order for each in batch], self.now)
        return why and Refusal("venue_unavailable", why)

    def blocks(self):
        obstacles = self.tracker.availability.obstacles(self.now)
        return [
            Block(mode="live", code="venue_unavailable", cause=each.cause, remedy=each.remedy) for each in obstacles
        ]

    def prepare(self, order, record):
        if self.tracker.needs_refresh(order):
            self.world.venue.orders.refresh_balance(self.world.wallet, order.token)
            self.tracker.refreshed(order.token)
        signed = Signed(order.id, f"0x{next(self.world.salts):064x}", "")
        self._later(self.world.random.uniform(0, 30), lambda: self.report(signed))
        return False

    def submit(self, batch, last_check):
        """Now and then the process is held up between this call and the write."""
        self.tracker.submit(batch, self.now)
        held_up_ms = self.world.random.uniform(0, 4000) if self.world.random.random() < 0.05 else 0
        self._later(held_up_ms, lambda: self._write(batch, last_check))

    def cancel(self, orders):
        self.tracker.cancel(orders)

    def adopt(self, orders):
        self.tracker.adopt(orders, self.now)

    def read_wallet(self, tokens, *, at_once):
        self.tracker.read_wallet(tokens, at_once, self.now)

    # The network

    def _later(self, ms, action):
        self.world.network.after(ms, lambda: self.alive and action())

    def _write(self, batch, last_check):
        refusal = next(filter(None, (last_check(each.order) for each in batch)), None)
        for order, _, signed in batch:
            if refusal:
                self.world.seen["withheld"] += 1
                self.tracker.withheld(signed.venue_id, refusal, self.now)
            else:
                self._post(order, signed.venue_id)

    def _post(self, order, venue_id):
        world, market = self.world, self.world.markets[order.market]
        world.note_post(order, venue_id)
        theirs = UserOrder(
            id=venue_id,
            key=KEY,
            wallet=world.wallet,
            market=market,
            outcome=market.tokens.index(order.token),
            side=order.side,
            price=int(order.price * ONE),
            size=order.size,
            amount=order.amount,
            kind=order.time_in_force,
            post_only=order.post_only,
        )

        def heard(reply):
            self.tracker.posted(venue_id, reply if isinstance(reply, Failed) else self.reader.posted(reply), self.now)

        self._request(lambda answer: world.venue.orders.place(theirs, answer), heard)

    def _carry_out(self, request):
        orders, tracker = self.world.venue.orders, self.tracker
        if isinstance(request, Cancel):
            self._request(
                lambda answer: answer(self.reader.cancelled(orders.cancel(self.world.wallet, request.ids))),
                lambda reply: tracker.cancelled(request, reply, self.now),
            )
        elif isinstance(request, Read):
            self._request(lambda answer: self._read(request, answer), lambda got: tracker.read(request, got, self.now))
        elif isinstance(request, Heartbeat):
            self._request(self._beat, lambda reply: tracker.availability.heartbeat_sent(request, reply, self.now))
        else:
            is_allowed = not self.world.is_geoblocked
            self._request(
                lambda answer: answer(is_allowed), lambda got: tracker.availability.region_checked(got, self.now)
            )

    def _ask_relayer(self, request):
        venue, tracker, reader = self.world.venue, self.transactions, self.reader
        if isinstance(request, Submit):
            held_up_secs = self.world.random.uniform(0, 20) if self.world.random.random() < 0.05 else 0.1
            self._later(1000 * held_up_secs, lambda: self._submit(request))
        elif isinstance(request, ReadStatus):
            self._request(
                lambda answer: answer(relayer_reading.status_of(reader, venue.relayer.status_row(request.venue_id))),
                lambda status: tracker.status_read(request, status, self.now),
            )
        else:

            def list_activity(answer):
                rows = venue.chain.activity_rows(self.world.wallet)
                answer([relayer_reading.activity_of(reader, row) for row in rows])

            self._request(list_activity, lambda rows: tracker.activity_read(rows, self.now))

    def _submit(self, request):
        world, relayer = self.world, self.world.venue.relayer
        if not request.may_send():
            return self.transactions.submitted(request, NotSent("withdrawn", "it was withdrawn"), self.now)
        calls = [SimCall(call.kind, call.market, call.size) for call in request.calls]
        nonce, deadline_s = relayer.nonce(world.wallet), int(self.now + world.valid_secs)
        conversions = world.note_transaction(request.id)

        def arrive(answer):
            try:
                accepted = relayer.submit(world.wallet, calls, nonce, deadline_s)
            except OrderRefused as refusal:
                retry_after = refusal.body.get("retry_after_seconds")
                return answer(relayer_reading.refusal_of(refusal.status, str(refusal), retry_after) or refusal)
            world.accepted[accepted] = conversions
            return answer(Submitted(accepted.id))

        return self._request(arrive, lambda reply: self.transactions.submitted(request, reply, self.now))

    def _read(self, request, answer):
        orders, wallet, reader = self.world.venue.orders, self.world.wallet, self.reader
        listed = [] if request.expected is None else reader.listed(orders.order_rows(KEY))
        for name in sorted({*(request.expected or ())} - {each.id for each in listed}):
            try:
                listed += reader.listed([row] if (row := orders.order_row(KEY, name)) else [])
            except OrderRefused:
                self.world.seen["look-ups"] += 1
        balances = {}
        for token in () if request.tokens is None else (None, *request.tokens):
            orders.refresh_balance(wallet, token)
            balances[token] = reader.balance(orders.balance(wallet, token))
        cash = balances.pop(None, None)

        def read_trades():
            self.world.advance_venue()
            trades = list(map(reader.trade, orders.trade_rows(wallet, request.trades_after)))
            answer(AccountSnapshot(listed, cash, balances, trades))

        self.world.network.after(self.world.latency(), read_trades)

    def _beat(self, answer):
        orders = self.world.venue.orders
        try:
            self.heartbeat_id = orders.heartbeat(KEY, self.heartbeat_id)
        except OrderRefused as stale:
            self.heartbeat_id = orders.heartbeat(KEY, stale.body["heartbeat_id"])
        answer(None)

    def _request(self, work, heard):
        """A request outlives its sender, and may arrive after the sender has been told that it failed."""
        world = self.world
        fate = world.random.choice(["request", "reply", "late"]) if world.random.random() < world.loss else None
        world.seen[f"lost {fate}"] += 1

        def answer(reply):
            if isinstance(reply, OrderRefused):
                reply = failure(reply.status, str(reply), reply.body.get("retry_after_seconds"))
            if fate is None:
                self._later(world.latency(), lambda: heard(reply))

        def arrive():
            world.advance_venue()
            try:
                work(answer)
            except OrderRefused as refusal:
                answer(refusal)

        if fate:
            self._later(world.latency(), lambda: heard(Failed("timed out")))
        if fate != "request":
            world.network.after(world.random.uniform(0, world.latest_ms) if fate == "late" else world.latency(), arrive)

    def _connect(self):
        def hear(event):
            if event is None:
                self.world.venue.orders.listeners.pop(hear, None)
                self._later(0, lambda: self.tracker.channel(False, self.now))
                self._later(self.world.random.uniform(1, 2000), self._connect)
                return
            for each in self.reader.events(msgspec.json.encode(event)):
                self._later(self.world.latency(), lambda each=each: self.tracker.event(each, self.now))

        self.world.venue.orders.listeners[hear] = KEY
        self.tracker.channel(True, self.now)


def free_cash(venue, wallet):
    """What the venue would let the wallet spend, leaving out the fees of orders that rest."""
    owed = sum(-trade.cash for trade in wallet.unconfirmed if trade.order.side == "BUY")
    bids = (order for order in venue.orders.open.values() if order.side == "BUY" and order.key == KEY)
    return wallet.cash - owed - sum(order.amount or order.remaining * Decimal(order.price) / ONE for order in bids)
