"""A plain reader of the market channel that shares no code with the simulator."""

import json
from decimal import Decimal

from polybus.sim import SimSettings, Venue

START_MS = 1_800_000_000_000


def make_venue(**settings):
    return Venue(SimSettings(**{"markets": 4, "depth": 4, "series": (), "history": True, **settings}), START_MS)


def run(venue, ms):
    venue.advance(venue.now_ms + ms)


class Subscriber:
    """One socket. `read` returns the events that have arrived, and `apply` keeps books from them."""

    def __init__(self, venue, tokens=None, custom=True):
        self.venue = venue
        self.socket = venue.connect()
        self.levels = {}
        self.ms = {}
        if tokens is None:
            tokens = [token for market in venue.markets.values() for token in market.tokens]
        self.send(type="market", assets_ids=list(tokens), custom_feature_enabled=custom)

    def send(self, **request):
        self.socket.receive(json.dumps(request))

    def resubscribe(self, tokens):
        self.send(operation="unsubscribe", assets_ids=list(tokens))
        self.send(operation="subscribe", assets_ids=list(tokens), custom_feature_enabled=True)

    def read(self, ms=0, kind=None):
        run(self.venue, ms)
        frames = [json.loads(text) for text in self.socket.due()]
        events = [event for frame in frames for event in (frame if isinstance(frame, list) else [frame])]
        return [event for event in events if kind in (None, event["event_type"])]

    def follow(self, ms, prune=True):
        events = self.read(ms)
        for event in events:
            self.apply(event, prune)
        return events

    def apply(self, event, prune=True):
        """Returns whether the event was applied to a book."""
        kind, ms = event["event_type"], int(event["timestamp"])
        if kind == "book" and (ms >= self.ms.get(event["market"], 0) or "tick_size" in event):
            sides = {"BUY": event["bids"], "SELL": event["asks"]}
            self.levels[event["asset_id"]] = {
                side: {Decimal(level["price"]): level["size"] for level in levels} for side, levels in sides.items()
            }
        elif kind == "price_change" and event["market"] in self.ms:
            for entry in event["price_changes"]:
                self._set(self.levels[entry["asset_id"]], entry, prune)
        else:
            return False
        self.ms[event["market"]] = ms
        return True

    def book(self, token):
        levels = self.levels[token]
        bids, asks = sorted(levels["BUY"].items(), reverse=True), sorted(levels["SELL"].items())
        return tuple(tuple((str(price), size) for price, size in side) for side in (bids, asks))

    def books(self, market):
        return {token: self.book(token) for token in market.tokens}

    def is_right(self, market):
        return self.books(market) == self.venue.truth(market.id).books

    @staticmethod
    def _set(levels, entry, prune):
        levels[entry["side"]][Decimal(entry["price"])] = entry["size"]
        bid, ask = (Decimal(entry["best_bid"]), Decimal(entry["best_ask"])) if prune else (1, 0)
        levels["BUY"] = {price: size for price, size in levels["BUY"].items() if size != "0" and price <= bid}
        levels["SELL"] = {price: size for price, size in levels["SELL"].items() if size != "0" and price >= ask}
