"""Rebuilds books from what is published, with no code of polybus's, and notes all that departs from the truth."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

HEARTBEAT_SECS = 5


@dataclass
class Copy:
    books: dict = field(default_factory=dict)
    epoch: int = 0
    seq: int = 0
    ms: int = 0
    live_ms: int = 0
    first_ms: int | None = None
    in_sync: bool = False
    status: str = "stale"
    heard_at: float = 0
    reached: set = field(default_factory=set)
    gaps: list = field(default_factory=list)
    statuses: list = field(default_factory=list)
    top: dict | None = None
    wrong_since: float | None = None
    longest_wrong: float | None = None


def _same(books, state):
    return all(books[token] == (dict(depth.bids), dict(depth.asks)) for token, depth in state.books.items())


def _content(trade):
    return trade.token, trade.ms, trade.price, trade.size


class Subscriber:
    def __init__(self, venue, time):
        self.venue, self.time = venue, time
        self.copies = defaultdict(Copy)
        self.trades, self.trade_ids = Counter(), set()
        self.false_verified = []
        self.faults = []
        self.seq_gaps = 0
        self.oldest_live_secs = 0
        """The longest that a change had been true at the venue while a book without it was published as live."""

    def status(self, market):
        copy = self.copies[market]
        return copy.status if copy.in_sync and self.time.now - copy.heard_at < HEARTBEAT_SECS else "stale"

    def statuses(self):
        return {key[:8]: copy.statuses[-3:] for key, copy in self.copies.items()}

    def is_exact(self, market):
        copy = self.copies[market]
        return copy.in_sync and _same(copy.books, self.venue.truth(market))

    def gaps(self):
        return [gap for copy in self.copies.values() for gap in copy.gaps]

    def missed(self, market):
        """The times of the settled states that we never held."""
        copy, before, missed = self.copies[market], None, []
        for state in self.venue.history.states(market):
            if state.settled:
                if state.ms > copy.first_ms and state.ms not in copy.reached and state.books != before:
                    missed.append(state.ms)
                before = state.books
        return missed

    def lost_trades(self, market):
        first_ms = self.copies[market].first_ms + 1000
        trades = (trade for trade in self.venue.trades if trade.market == market and trade.ms > first_ms)
        return [ms for _, ms, _, _ in (Counter(map(_content, trades)) - self.trades).elements()]

    def repeated_trades(self):
        return self.trades - Counter(map(_content, self.venue.trades))

    def hear(self, subject, message):
        copy, kind = self.copies[message["market"]], message["type"]
        if kind == "trade":
            self.trades[message["token"], message["event_ms"], message["price"], message["size"]] += 1
            if message["id"] in self.trade_ids:
                self._fault("a trade was repeated", message)
            self.trade_ids.add(message["id"])
        elif kind == "gap":
            copy.gaps.append((message["from_ms"], message["to_ms"], message["reason"]))
        elif message["epoch"] >= copy.epoch:
            (self._hear_top if kind == "top" else self._hear_book)(copy, message)

    def _hear_top(self, copy, top):
        copy.top = top
        if copy.in_sync and (top["epoch"], top["seq"]) == (copy.epoch, copy.seq) and not self.top_agrees(copy):
            self._fault("a top disagrees with its book", top)

    @staticmethod
    def top_agrees(copy):
        def best(side, pick):
            return list(pick(side.items(), key=lambda level: float(level[0]))) if side else None

        shown = {quote["token"]: (quote["bid"], quote["ask"]) for quote in copy.top["books"]}
        return shown == {token: (best(bids, max), best(asks, min)) for token, (bids, asks) in copy.books.items()}

    def _hear_book(self, copy, message):
        kind = message["type"]
        follows = message["epoch"] == copy.epoch and message["seq"] == copy.seq + (kind != "status")
        if message["epoch"] > copy.epoch and kind != "snapshot" and (message["seq"] or message["status"] == "live"):
            self.seq_gaps += 1
        if kind == "snapshot":
            copy.books, copy.in_sync = {}, True
        elif not follows:
            self.seq_gaps += copy.in_sync and message["epoch"] == copy.epoch
            copy.in_sync = False
        copy.epoch, copy.seq, copy.heard_at = message["epoch"], message["seq"], self.time.now
        if not copy.statuses or copy.status != message["status"]:
            copy.statuses.append((round(self.time.now, 2), message["status"], message.get("reason")))
        copy.status = message["status"]
        if copy.in_sync:
            for levels in message.get("books", ()):
                sides = copy.books.setdefault(levels["token"], ({}, {}))
                for side, name in zip(sides, ("bids", "asks"), strict=True):
                    side.update(levels[name])
                    for price in [price for price, size in side.items() if size == "0"]:
                        del side[price]
            self._judge(copy, message)

    def _judge(self, copy, message):
        market, ms = message["market"], message["event_ms"]
        copy.ms, copy.first_ms = ms, copy.first_ms or ms
        states = self.venue.history.at(market, ms)
        if any(state.settled and _same(copy.books, state) for state in states):
            copy.reached.add(ms)
        true = all(
            any(books == (dict(state.books[token].bids), dict(state.books[token].asks)) for state in states)
            for token, books in copy.books.items()
        )
        if copy.status != "live" or true:
            copy.wrong_since = None
        else:
            if message["verified_ms"] >= ms:
                self.false_verified.append(message)
            copy.wrong_since = copy.wrong_since or self.time.now
            copy.longest_wrong = max(copy.longest_wrong or 0, self.time.now - copy.wrong_since)
        if copy.status == "live":
            if ms < copy.live_ms:
                self._fault("a live book went back in time", message)
            copy.live_ms = ms
            self._note_age(market, ms)

    def _note_age(self, market, ms):
        next_ms = None
        for state in reversed(self.venue.history.states(market)):
            if state.ms <= ms:
                break
            next_ms = state.ms
        if next_ms is not None:
            self.oldest_live_secs = max(self.oldest_live_secs, (self.time.venue_ms - next_ms) / 1000)

    def _fault(self, what, message):
        self.faults.append(f"{self.time.now:.2f} s: {what}: {message}")
