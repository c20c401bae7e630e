"""Plays a recording's prepared rows. This is a backtest's inner loop.

A change that merely continues a live book is applied once, to books that the playback and the bot's feeds share, with
no message in between. The paper executor sees it only if it is at or above a resting order's price. Every other row
takes the same way as in a replay, and both ways leave the same state.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat

from polybus.backtest.loop import RecordedTimeLoop
from polybus.backtest.tally import Tally
from polybus.book import Book, spell
from polybus.book.levels import NO_ASK
from polybus.client import MarketBook
from polybus.client.streams import Streams
from polybus.client.tracker import Tracker
from polybus.recording.format import Line
from polybus.recording.playback import Playback, RecordedMarket
from polybus.recording.prepared import Change, ChangeKey, Row, as_line
from polybus.replay.publisher import ReplayPublisher
from polybus.wire.books import LIVE


@dataclass(slots=True)
class _DirectPath:
    """For the changes of one key."""

    market: RecordedMarket
    bidding: Book
    asking: Book
    lowest_relevant_bid: str
    followers: Sequence[tuple[MarketBook, Streams[MarketBook]]]


class Player:
    """Each call of `resume` plays rows until one may have given the bot work, or the loop's horizon stops it."""

    def __init__(
        self,
        rows: Iterator[Row],
        playback: Playback,
        publisher: ReplayPublisher,
        tally: Tally,
        loop: RecordedTimeLoop,
        trackers_on: Callable[[str], list[Tracker] | None],
    ) -> None:
        """`trackers_on` gives those that listen to a subject, or None if anything else does too."""
        self._playback, self._publisher, self._tally, self._loop = playback, publisher, tally, loop
        self._trackers_on, self._backtest = trackers_on, publisher.backtest
        self._paths: dict[ChangeKey, _DirectPath] = {}
        self._keys: dict[str, list[ChangeKey]] = {}  # by market
        self._unnoted: dict[str, Change] = {}  # by market: its last change, if only the levels have been applied
        self.next_us: int | None = playback.at_us
        """The time of the row that waits. None once there is no more."""
        self.failure: Exception | None = None
        self.resume = self._play(rows).__next__
        self._backtest.system.paper_executor.on_orders_changed = self.forget_market

    def forget_market(self, market: str) -> None:
        self._catch_up_market(market)
        for key in self._keys.pop(market, ()):
            del self._paths[key]

    def forget_all(self) -> None:
        """After a change of who listens."""
        self.catch_up()
        self._paths.clear()
        self._keys.clear()

    def stop_sharing(self, tracker: Tracker) -> None:
        """Its books must stay as they are, now that it no longer listens."""
        for book in tracker.books.values():
            book.replica.books = book.copy().replica.books

    def _play(self, rows: Iterator[Row]) -> Iterator[bool]:
        """Yields whether it has played anything. Setting a level is written out, since calls would double the time."""
        loop, tally, paths, unnoted = self._loop, self._tally, self._paths, self._unnoted
        try:
            for row in rows:
                if type(row) is not tuple:
                    yield from self._play_line(as_line(row))
                    continue
                at_us, (key, bid, ask, _), size, _ = row
                while at_us >= loop.horizon_us:
                    self.next_us = at_us
                    yield False
                if (path := paths.get(key) or self._find_path(row)) is None:
                    yield from self._play_line(as_line(row))
                    continue

                bidding, asking = path.bidding, path.asking
                if size != "0":
                    bidding.bids[bid] = asking.asks[ask] = size
                    if bid > bidding.best_bid:
                        bidding.best_bid = bid
                    if ask < asking.best_ask:
                        asking.best_ask = ask
                else:
                    bidding.set_bid(bid, size)
                    asking.set_ask(ask, size)
                tally.events += 1
                loop.at_us, unnoted[key.market] = at_us, row

                is_news = False
                for book, streams in path.followers:
                    if not streams.references:
                        continue
                    for reference in streams.references:
                        if (stream := reference()) is not None:
                            stream.put(book)
                            is_news = True
                if (bid >= path.lowest_relevant_bid and self._observe(path.market)) or is_news:
                    yield True
        except Exception as error:  # this can run inside the bot's `async for`, which must not catch it
            self.failure = error
        self.catch_up()
        self._playback.at_us, self.next_us = loop.at_us, None
        yield from repeat(False)

    def catch_up(self) -> None:
        """Bring each market's `seq` and times up to its levels. Call it before the trader acts, or a request comes."""
        for market in list(self._unnoted):
            self._catch_up_market(market)

    def _catch_up_market(self, name: str) -> None:
        if (change := self._unnoted.pop(name, None)) is None:
            return
        at_us, (key, _, _, details), _, number = change
        path, (seq, event_ms, recv_us, sent_us, verified_ms) = self._paths[key], details(number)
        replicas = [book.replica for book, _ in path.followers]
        for state in (path.market, *replicas):
            state.seq, state.event_ms, state.recv_us = seq, event_ms, recv_us
            if key.is_verified:
                state.verified_ms = verified_ms
        path.market.sent_us, path.market.stated_ms = sent_us, verified_ms if key.is_verified else None
        for replica in replicas:
            replica.heard = replica.changed = (at_us - self._loop.origin_us) / 1e6

    def _play_line(self, line: Line) -> Iterator[bool]:
        loop = self._loop
        while line.at_us >= loop.horizon_us:
            self.next_us = line.at_us
            yield False
        loop.at_us = line.at_us
        if about := line.book or line.record or line.lifecycle:
            self.forget_market(about.market)
        elif line.gone or line.loss or line.header:
            self.forget_all()
        self._publisher.play(line)
        if line.gone or line.header:
            self._tally.has_departures = True
        loop.horizon_us = min(loop.horizon_us, self._backtest.due_us, self._tally.due_us)
        yield True

    def _observe(self, market: RecordedMarket) -> bool:
        """Returns whether that has changed the ledger."""
        self._catch_up_market(market.market)
        entries, at_us = self._backtest.system.queue.length, self._loop.at_us
        self._publisher.advance(at_us)
        self._backtest.changed((market,), at_us)
        if self._backtest.system.queue.length == entries:
            return False
        self._loop.horizon_us = 0
        return True

    def _find_path(self, change: Change) -> _DirectPath | None:
        """The later changes of its key follow on from it until another line of the market comes."""
        _, (key, _, _, details), _, number = change
        self._catch_up_market(key.market)
        market = self._playback.continuing(key.market, key.epoch)
        subject = self._publisher.subject_if_priced(key.market)
        if market is None or subject is None or self._backtest.has_strategies or details(number)[0] != market.seq + 1:
            return None
        if (
            not market.status == key.status == LIVE
            or market.reason
            or market.books.keys() != {key.bid_token, key.ask_token}
        ):
            return None
        if (followers := self._followers(market, subject)) is None:
            return None
        lowest = self._backtest.system.paper_executor.lowest_relevant_bid(key.market, key.bid_token)
        bidding, asking = market.books[key.bid_token], market.books[key.ask_token]
        path = self._paths[key] = _DirectPath(
            market, bidding, asking, NO_ASK if lowest is None else spell(lowest), followers
        )
        self._keys.setdefault(key.market, []).append(key)
        return path

    def _followers(self, market: RecordedMarket, subject: str) -> list[tuple[MarketBook, Streams[MarketBook]]] | None:
        """None unless each has the market just as the playback does."""
        trackers = self._trackers_on(subject)
        if trackers is None or (trackers and self._tally.availability.statuses.get(market.market) != LIVE):
            return None
        followers = []
        for tracker in trackers:
            book = tracker.live_book(market.market)
            if book is None or book.replica.reason or (book.epoch, book.seq) != (market.epoch, market.seq):
                return None
            book.replica.books, book.catch_up = market.books, partial(self._catch_up_market, market.market)
            followers.append((book, tracker.streams))
        return followers
