"""The frames that benchmarks run on: the simulator's book events, one to a frame."""

import json
from dataclasses import dataclass

from polybus.exchange import stream
from polybus.polymarket.codec import PolymarketCodec
from polybus.sim import SimSettings, Venue
from polybus.sim.gamma import market_row
from polybus.wire.market import Market, Outcome

START_MS = 1_800_000_000_000
TOKENS_A_SOCKET = 500


@dataclass
class Traffic:
    markets: dict[str, Market]
    rows: dict[str, dict]
    """As Gamma lists them, by slug."""
    openings: dict[str, list[bytes]]
    events: list[stream.Event]


def simulated(markets: int, depth: int, secs: int, rate: float = 2000) -> Traffic:
    # NautilusTrader checks the hash of a book that has a tick size, and so refuses one whose hash is empty.
    plain = {"series": (), "quirks": False, "neg_risk_events": 0, "v2_every": 0, "opening_tick_size": False}
    venue, codec = Venue(SimSettings(markets=markets, depth=depth, rate=rate, **plain), START_MS), PolymarketCodec()
    tokens = [token for market in venue.markets.values() for token in market.tokens]
    sockets = []
    for first in range(0, len(tokens), TOKENS_A_SOCKET):
        sockets.append(venue.connect())
        sockets[-1].receive(json.dumps({"type": "market", "assets_ids": tokens[first : first + TOKENS_A_SOCKET]}))
    events = []
    for step in range(secs * 10 + 1):
        venue.advance(START_MS + 100 * step)
        events += [event for socket in sockets for frame in socket.due() for event in codec.split(frame.encode())]
    books = {event.token: event.raw for event in reversed(events) if event.kind == stream.BOOK}
    records, rows = {}, {}
    for key, market in venue.markets.items():
        names = {"market": key, "group": "bench", "slug": market.slug, "question": market.question}
        outcomes = tuple(map(Outcome, market.outcomes, market.tokens))
        records[key] = Market(outcomes=outcomes, tick_size="0.001", min_order_size="5", **names)
        rows[market.slug] = market_row(market, None, 1) | {"orderPriceMinTickSize": 0.001}
    changes = [each for each in events if each.kind <= stream.BOOK and each.raw is not books.get(each.token)]
    changes.sort(key=lambda event: event.ms)
    return Traffic(
        records, rows, {key: [books[token] for token in each.tokens] for key, each in records.items()}, changes
    )
