"""A second exchange that shares nothing with Polymarket: lines of words, prices in cents, and no numbering."""

from types import SimpleNamespace

import msgspec

from polybus.exchange import stream
from polybus.exchange.catalogue import CatalogueError, Listing, Name
from polybus.exchange.protocol import Limits
from polybus.wire.catalogue import Factors
from polybus.wire.market import Market, Outcome

KINDS = {"open": stream.OPENING, "set": stream.DELTA, "deal": stream.TRADE}


def dollars(cents):
    return f"0.{int(cents):02}"


class Codec:
    """`<kind> <market> <ms> <token> <id> <cents>:<size>...`. There are only bids."""

    ping = "knock"

    def subscribe(self, tokens, *, first):
        return " ".join(["watch", *tokens])

    def unsubscribe(self, tokens):
        return " ".join(["ignore", *tokens])

    def is_final_close(self, code, reason):
        return False

    def split(self, frame):
        if frame == b"who":
            return [stream.Event(stream.PONG, frame)]
        lines = [(line, line.decode().split()) for line in frame.splitlines()]
        return [stream.Event(KINDS[w[0]], line, w[1], int(w[2]), hash(line), w[3]) for line, w in lines]

    def book_event(self, raw):
        kind, _, ms, token, _, *pairs = raw.decode().split()
        common = {"token": token, "side": "BUY", "best_bid": None, "best_ask": None}
        levels = [SimpleNamespace(price=dollars(c), size=s, **common) for c, s in (pair.split(":") for pair in pairs)]
        changes = levels if kind == "set" else None
        return SimpleNamespace(ms=int(ms), changes=changes, bids=levels, asks=[], tick_size=None, **common)

    def trade(self, raw):
        *_, token, number, pair = raw.decode().split()
        cents, size = pair.split(":")
        return stream.VenueTrade(number, token, dollars(cents), size, "SELL", None)

    def notice(self, raw):
        raise stream.BadEvent("the toy exchange has no lifecycle events")


class Catalogue:
    def __init__(self, url, http):
        self.counts = {"ok": 0, "error": 0, "skipped": 0}
        self._url, self._http = url, http

    async def _all(self):
        try:
            async with self._http.get(self._url) as response:
                names = (await response.text()).split()
        except OSError as error:
            raise CatalogueError(f"cannot reach the toy exchange: {error}") from None
        self.counts["ok"] += 1
        return [Listing(self._record(name), volume_24h=1e6, liquidity=1e6, spread=0.01) for name in names]

    @staticmethod
    def _record(name):
        outcomes = (Outcome("Heads", f"{name}-h"), Outcome("Tails", f"{name}-t"))
        fields = dict.fromkeys(("market", "group", "slug", "question"), name)
        return Market(**fields, outcomes=outcomes, tick_size="0.01", min_order_size="1", source="sim")

    async def scan(self, *, most_traded):
        yield await self._all()

    async def refresh(self, markets):
        return [listing for listing in await self._all() if listing.record.market in markets]

    async def find(self, name):
        return next(iter(await self.refresh({name.value: None})), None)

    async def events(self, slugs):
        return []

    def meanings(self, text, kind):
        return [Name("slug", text)]

    def window_slugs(self, series, from_ms, to_ms):
        return []


class Scorer:
    def factors(self, listing, outcomes, observed):
        return Factors(**{field.name: 0.5 for field in msgspec.structs.fields(Factors)})

    def score(self, factors, outcomes):
        return factors.liquidity


class Toy:
    limits = Limits(tokens_per_socket=4, tokens_per_audit=4, max_frame_bytes=4096, ping_secs=1, pong_timeout_secs=30)
    defaults = {"exchange_config": {"connections": {"subscriptions_per_connection": 4}}}  # noqa: RUF012

    def codec(self):
        return Codec()

    def catalogue(self, settings, http):
        return Catalogue(settings.exchange_config.connections.gamma_url, http)

    def scorer(self, settings):
        return Scorer()

    async def books(self, settings, http, tokens):
        async with http.post(settings.exchange_config.connections.gamma_url, data=" ".join(tokens)) as response:
            return dict(zip(tokens, (await response.read()).splitlines(), strict=True))
