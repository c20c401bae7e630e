"""A second exchange that shares nothing with Polymarket: lines of words, prices in cents, and no numbering."""

import msgspec

from polybus.book import exact_price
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
        return list(map(self._event, frame.splitlines()))

    def _event(self, line):
        kind, market, ms, token, *_ = line.decode().split()
        levels = self.book(line).bids.items() if kind == "set" else ()
        changes = [(token, "BUY", exact_price(price), size, None, None) for price, size in levels] or None
        return stream.Event(KINDS[kind], line, market, int(ms), hash(line), token, changes=changes)

    def repeats(self, raw, books):
        return None

    def book(self, raw):
        _, _, ms, token, _, *pairs = raw.decode().split()
        bids = {dollars(cents): size for cents, size in (pair.split(":") for pair in pairs)}
        return stream.VenueBook(token, int(ms), bids, {})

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
