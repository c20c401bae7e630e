"""Asks a worker for the present state of a market's books."""

from polybus.client.requests import ask_once
from polybus.runtime.bus.connection import Bus
from polybus.wire import subjects
from polybus.wire.books import Levels, Snapshot, Top

FETCH_SECS = 2.0


def as_snapshot(top: Top) -> Snapshot:
    """A top stands alone, so it is a snapshot of one level a side."""
    books = [Levels(each.token, [each.bid] if each.bid else [], [each.ask] if each.ask else []) for each in top.books]
    return Snapshot(top.source, top.market, top.epoch, top.seq, top.status, top.event_ms, top.recv_us, 0, books)


async def fetch_snapshot(bus: Bus, market: str, *, tops: bool = False) -> Snapshot:
    """Ask once. Raises one of `requests.FAILURES`."""
    if tops:
        return as_snapshot(await ask_once(bus, f"{subjects.GET_TOP}.{market}", None, Top, FETCH_SECS))
    snapshot: Snapshot = await ask_once(bus, f"{subjects.GET_BOOK}.{market}", None, Snapshot, FETCH_SECS)
    return snapshot
