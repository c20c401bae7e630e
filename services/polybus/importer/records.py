"""Each market's record as it was at the time, and when the rest of what is known today may be told."""

from dataclasses import dataclass

from msgspec.structs import replace

from polybus.exchange.catalogue import Listing
from polybus.importer.survey import SeenMarket
from polybus.wire.catalogue import CLOSED, RESOLVED, SUBSCRIBED
from polybus.wire.market import Market, Outcome

GROUP = "imported"
"""Of markets without a record."""
USUAL_TICK = "0.01"
USUAL_MIN_ORDER = "5"
QUIET_US = 900_000_000
"""A market leaves the recording this long after its last event, since the capture may have unsubscribed it."""
PRICE_TO_BEAT_US = 2_000_000
"""After a window's start. The tick that sets its price to beat takes up to this long to arrive."""
RESULT_US = 120_000_000
"""After a window's end, if neither the capture nor the catalogue says when it resolved."""


@dataclass(slots=True)
class ImportedMarket:
    record: Market
    """As it enters the recording: without a result or a price to beat."""
    is_listed: bool
    has_stated_tick: bool
    enters_us: int
    leaves_us: int
    price_to_beat: tuple[int, str] | None
    ending: tuple[int, Market] | None
    """When it closed, and a record with its result."""


def imported_market(name: str, seen: SeenMarket, listing: Listing | None) -> ImportedMarket:
    if listing and set(listing.record.tokens).isdisjoint(seen.tokens):
        listing = None
    today = listing.record if listing else _unlisted(name, seen.tokens)
    # Today's tick size would tell that the price was to come near 0 or 1.
    then = replace(today, tick_size=seen.tick_size or USUAL_TICK, state=SUBSCRIBED, reason=None)
    then = replace(then.with_result(None, final=False), price_to_beat=None, price_to_beat_source=None)
    ahead_us = max(seen.least_lag_us or 0, 0)  # if the capture's clock is fast, the venue's times come later on it
    price_to_beat = None
    if today.price_to_beat and today.start_ms:
        price_to_beat = 1000 * today.start_ms + PRICE_TO_BEAT_US + ahead_us, today.price_to_beat
    ending = _ending(today, seen, listing.closed_ms if listing else None, ahead_us)
    leaves_us = seen.last_us + QUIET_US
    return ImportedMarket(then, bool(listing), bool(seen.tick_size), seen.first_us, leaves_us, price_to_beat, ending)


def _ending(today: Market, seen: SeenMarket, closed_ms: int | None, ahead_us: int) -> tuple[int, Market] | None:
    if seen.resolved_us is not None:
        if not today.final and seen.winner in today.tokens:
            today = today.won_by(seen.winner or "")
        elif not today.final:
            today = today.with_result(None, final=False)
        return seen.resolved_us, replace(today, state=RESOLVED if today.final else CLOSED)
    if not today.final:
        return None
    if closed_ms:
        at_us = 1000 * max(closed_ms, (today.series and today.end_ms) or 0)
    elif today.series and today.end_ms:  # other markets trade past their end date
        at_us = 1000 * today.end_ms + RESULT_US
    else:
        return None
    return max(at_us + ahead_us, seen.last_us), replace(today, state=RESOLVED)


def _unlisted(name: str, tokens: list[str]) -> Market:
    """If the input never names the other outcome's token, it gets a name that no real token has."""
    first, second = sorted(tokens) if len(tokens) == 2 else (tokens[0], f"not-{tokens[0][:100]}")
    return Market(
        market=name,
        group=GROUP,
        slug=name,
        question=name,
        outcomes=(Outcome("A", first), Outcome("B", second)),
        tick_size=USUAL_TICK,
        min_order_size=USUAL_MIN_ORDER,
    )
