"""Turns Gamma's rows into listings.

Any field can be absent, null or of another type. A row is refused only for what a subscription cannot do without.
"""

import math
import re
import time
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw, Struct

from polybus.book.numbers import is_canonical, spell
from polybus.exchange.catalogue import Authority, EventListing, Listing
from polybus.polymarket.names import Window, series_name, window_of
from polybus.wire.catalogue import CLOSED, LISTED
from polybus.wire.ids import canonical_id
from polybus.wire.market import Basket, Fee, Market, Outcome
from polybus.wire.prices import FROM_CATALOGUE, is_amount
from polybus.wire.subjects import group_name, is_part

# For the few rows that lack them. An opening book states the true tick.
USUAL_TICK = "0.01"
USUAL_MIN_ORDER = "5"
MAX_TEXT = 500
MAX_DIGITS = 18
DIRECTIONAL = "0x04"
"""Begins the id of a `v2` market that can resolve Yes together with others of its event."""
COINS = ("btc", "eth", "sol", "xrp", "doge", "bnb", "hype", "zec")
COIN_NAMES = {"bitcoin": "btc", "ethereum": "eth", "solana": "sol", "dogecoin": "doge"}
RESOLVED_STATUSES = ("resolved", "settled")
USUAL_RESULTS = (("1", "0"), ("0", "1"), ("0.5", "0.5"))

UNREADABLE = (ValueError, RecursionError)
"""What reading a row can raise; msgspec's errors are among the first."""


class _Parent(Struct, rename="camel"):
    slug: Any = None
    series_slug: Any = None
    neg_risk_market_id: Any = msgspec.field(default=None, name="negRiskMarketID")
    simulated: Any = None
    event_metadata: Any = None
    resolution_source: Any = None


class _Event(_Parent):
    id: Any = None
    parent_event_id: Any = None
    neg_risk_augmented: Any = None
    markets: list[Raw] | None = None


class _Row(Struct, rename="camel"):
    condition_id: Any = None
    version: Any = None
    slug: Any = None
    question: Any = None
    outcomes: Any = None
    outcome_prices: Any = None
    uma_resolution_status: Any = None
    resolution_status: Any = None
    clob_token_ids: Any = None
    position_ids: Any = None
    active: Any = None
    closed: Any = None
    closed_time: Any = None
    archived: Any = None
    enable_order_book: Any = None
    accepting_orders: Any = None
    neg_risk: Any = None
    neg_risk_market_id: Any = msgspec.field(default=None, name="negRiskMarketID")
    onchain_event_id: Any = None
    order_price_min_tick_size: Any = None
    order_min_size: Any = None
    fees_enabled: Any = None
    fee_schedule: Any = None
    seconds_delay: Any = None
    rewards_min_size: Any = None
    rewards_max_spread: Any = None
    clob_rewards: Any = None
    resolution_source: Any = None
    crypto_market_config: Any = None
    volume_24h: Any = msgspec.field(default=None, name="volume24hr")
    liquidity_num: Any = None
    liquidity: Any = None
    spread: Any = None
    start_date: Any = None
    event_start_time: Any = None
    game_start_time: Any = None
    clear_book_on_start: Any = None
    end_date: Any = None
    simulated: Any = None
    events: list[_Parent] | None = None


# A number with a fraction stays the text that Gamma wrote, so nothing passes through a float on its way to the wire.
_decode_row = msgspec.json.Decoder(_Row, float_hook=str).decode
_decode_event = msgspec.json.Decoder(_Event, float_hook=str).decode
WINDOW_DELAY_MS = 150
MAX_DELAY_SECS = 60
DAY_MS = 86_400_000
_FREE = Fee("0", "1")
_NO_PARENT = _Parent()

# Rows of one event arrive close together, so small caches let a large catalogue share most of its repeated values.
_basket = lru_cache(4096)(Basket)
_shared_fee = lru_cache(256)(Fee)


@lru_cache(4096)
def _shared(text: str) -> str:
    return text


@lru_cache(4096)
def _group(text: str) -> str:
    group = group_name(text)
    return text if group == text else group


def read_market(raw: bytes | Raw) -> Listing:
    """Raises one of `UNREADABLE`."""
    row = _decode_row(raw)
    return _listing(row, row.events[0] if row.events else _NO_PARENT)


def read_event(raw: bytes | Raw) -> EventListing:
    """Raises one of `UNREADABLE`, though not for a market within the event."""
    event = _decode_event(raw)
    if not (slug := _text(event.slug)):
        raise ValueError("the event has no slug")
    rows, listings = event.markets or [], []
    for row in rows:
        try:
            listings.append(_listing(_decode_row(row), event))
        except UNREADABLE:
            continue
    # An augmented event has outcomes that are not listed yet; one that does not say may be augmented.
    exhaustive = event.neg_risk_augmented is False and len(rows) > 1
    return EventListing(slug, listings, len(rows) - len(listings), exhaustive, _event_id(event.id))


def read_child(raw: bytes | Raw) -> tuple[str | None, EventListing]:
    """An event, after its parent's id. Raises one of `UNREADABLE`."""
    return _event_id(_decode_event(raw).parent_event_id), read_event(raw)


def _event_id(value: object) -> str | None:
    """An event's own id is a string, and its parent's an integer."""
    return _text(str(value)) if isinstance(value, str | int) else None


def _listing(row: _Row, parent: _Parent) -> Listing:
    market = row.condition_id
    if not isinstance(market, str) or not is_part(market):
        raise ValueError("conditionId is missing or cannot stand in a subject")
    market, outcomes = canonical_id(market), _outcomes(row)
    slug, event = _text(row.slug) or market, _text(parent.slug)
    event = slug if event == slug else event and _shared(event)
    window, basket = _window(row, slug, parent), _basket_of(row, market, parent)
    closed = row.closed is True
    underlying, twap_secs = _underlying(row, window) if window else (None, None)
    price_to_beat = _stated(_member(parent.event_metadata, "priceToBeat")) if window else None
    resolution_source = _text(row.resolution_source) or (_text(parent.resolution_source) if window else None)
    reward_cents = _stated(row.rewards_max_spread)
    record = Market(
        market=market,
        group=_group(window.series if window else event or slug),
        slug=slug,
        question=_text(row.question) or slug,
        event=event,
        outcomes=outcomes,
        tick_size=_positive(row.order_price_min_tick_size, below=1) or USUAL_TICK,
        min_order_size=_positive(row.order_min_size) or USUAL_MIN_ORDER,
        neg_risk=row.neg_risk is True,
        basket=basket,
        fee=_fee(row),
        taker_delay_ms=_taker_delay_ms(row, is_window=window is not None),
        rebate_rate=_stated(_member(row.fee_schedule, "rebateRate")) if row.fees_enabled is True else None,
        reward_min_size=_stated(row.rewards_min_size),
        reward_max_spread=reward_cents and _stated(str(Decimal(reward_cents) / 100)),
        reward_daily_rate=_daily_reward(row.clob_rewards),
        resolution_source=resolution_source and _shared(resolution_source),
        underlying=underlying,
        twap_secs=twap_secs,
        price_to_beat=price_to_beat,
        price_to_beat_source=price_to_beat and FROM_CATALOGUE,
        series=_shared(window.series) if window else None,
        start_ms=window.start_ms if window else _ms(row.event_start_time or row.game_start_time or row.start_date),
        end_ms=_ms(row.end_date) or (window.end_ms if window else None),
        clears_at_ms=_ms(row.game_start_time) if row.clear_book_on_start is True else None,
        state=CLOSED if closed else LISTED,
        source="sim" if row.simulated is True or parent.simulated is True else "venue",
    )
    authority = Authority.NONE
    if closed:
        payouts, final, authority = _result(row)
        record = record.with_result(payouts, final=final)
    return Listing(
        record,
        volume_24h=_amount(row.volume_24h) or 0.0,
        liquidity=_amount(row.liquidity_num) or _amount(row.liquidity) or 0.0,
        spread=_spread(row.spread) if isinstance(row.spread, str | int) else None,
        obstacle=_obstacle(row),
        against=next((each.token for each in outcomes if each.name.lower() == "no"), None) if basket else None,
        authority=authority,
        closed_ms=_ms(row.closed_time) if closed else None,
    )


def _outcomes(row: _Row) -> tuple[Outcome, ...]:
    if row.version not in (None, "", "v1", "v2"):
        raise ValueError("the protocol version is unknown")
    # Many v1 rows have positionIds too, and those have no book.
    tokens, names = _array(row.position_ids if row.version == "v2" else row.clob_token_ids), _array(row.outcomes)
    if not len(tokens) == len(names) == 2 or tokens[0] == tokens[1]:
        raise ValueError("the market does not have two outcomes with a token each")
    if not all(isinstance(token, str) and is_part(token) for token in tokens) or not all(map(_text, names)):
        raise ValueError("a token or an outcome's name is not valid")
    return tuple(Outcome(_shared(name[:MAX_TEXT]), token) for name, token in zip(names, tokens, strict=True))


def _basket_of(row: _Row, market: str, parent: _Parent) -> Basket | None:
    if row.version == "v2" and market.startswith(DIRECTIONAL):
        return None
    basket = row.neg_risk is True and (row.neg_risk_market_id or parent.neg_risk_market_id or row.onchain_event_id)
    if basket and not (isinstance(basket, str) and is_part(basket)):
        raise ValueError("negRiskMarketID is not valid")
    return _basket(basket) if basket else None


def _window(row: _Row, slug: str, parent: _Parent) -> Window | None:
    """Hourly and daily windows have dates in words for slugs. A league has a `seriesSlug` too, but does not roll."""
    if window := window_of(slug):
        return window
    series = series_name(_text(parent.series_slug) or "")
    if "-updown-" in series and (start := _ms(row.event_start_time)) and (end := _ms(row.end_date)):
        return Window(group_name(series), start, end)
    return None


def _underlying(row: _Row, window: Window) -> tuple[str | None, int | None]:
    """The symbol, and the length of its TWAP if the row says that it resolves by one."""
    config, coin = row.crypto_market_config, window.series.partition("-updown-")[0]
    coin = COIN_NAMES.get(coin, coin)
    if not (coin in COINS or (isinstance(config, dict) and re.fullmatch("[a-z0-9]{1,20}", coin))):
        return None, None
    secs = _member(config, "twapLookbackSeconds")
    is_twap = _member(config, "twapEnabled") is True and type(secs) is int and 0 < secs <= 86400
    return _shared(f"{coin}usd"), secs if is_twap else None


def _member(value: object, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _stated(value: object) -> str | None:
    """Gamma writes 0 for what does not apply."""
    exact = _exact(value)
    return exact if exact and exact != "0" and is_amount(exact) else None


def _daily_reward(programmes: object) -> str | None:
    """The sum over the programmes that run today. A date that cannot be read does not rule one out."""
    if not isinstance(programmes, list):
        return None
    now_ms, total = time.time() * 1000, Decimal(0)
    for each in programmes:
        first_day_ms, last_day_ms = _ms(_member(each, "startDate")), _ms(_member(each, "endDate"))
        has_begun = first_day_ms is None or first_day_ms <= now_ms
        has_ended = last_day_ms is not None and last_day_ms + DAY_MS <= now_ms
        if has_begun and not has_ended:
            total += Decimal(_stated(_member(each, "rewardsDailyRate")) or 0)
    return _stated(str(total))


def _taker_delay_ms(row: _Row, *, is_window: bool) -> int:
    """Gamma gives the delay of sports markets, and not that of crypto windows."""
    stated = round(1000 * min(_amount(row.seconds_delay) or 0, MAX_DELAY_SECS))
    return stated or (WINDOW_DELAY_MS if is_window else 0)


def _fee(row: _Row) -> Fee | None:
    if row.fees_enabled is False:
        return _FREE
    if row.fees_enabled is not True or not isinstance(row.fee_schedule, dict):
        return None
    rate, exponent = _exact(row.fee_schedule.get("rate")), _exact(row.fee_schedule.get("exponent"))
    return _shared_fee(rate, exponent) if rate and exponent else None


def _result(row: _Row) -> tuple[tuple[str, ...] | None, bool, Authority]:
    """A closed row's payouts, whether they are final, and on what authority."""
    status = (row.resolution_status if row.version == "v2" else None) or row.uma_resolution_status
    resolved = str(status).strip().lower() in RESOLVED_STATUSES
    payouts = _payouts(row, any_split=resolved)
    if status and not resolved:
        return payouts, False, Authority.ROW
    if payouts is None:
        return None, False, Authority.NONE
    return payouts, True, Authority.CONFIRMED if resolved else Authority.ROW


def _payouts(row: _Row, *, any_split: bool) -> tuple[str, ...] | None:
    """A row can close while it still shows the last prices, such as 0.9995 and 0.0005. Those are no result."""
    try:
        prices = tuple(_exact(price) or "" for price in _array(row.outcome_prices))
    except UNREADABLE:
        return None
    if prices in USUAL_RESULTS:
        return prices
    if not any_split or len(prices) != 2 or not all(prices):
        return None
    first, second = map(Decimal, prices)
    return prices if first + second == 1 and first == round(first, 2) else None


def _obstacle(row: _Row) -> str | None:
    if row.archived is True:
        return "it is archived"
    if row.active is False:
        return "it is not active"
    if row.enable_order_book is False:
        return "it has no order book"
    return "it is not accepting orders" if row.accepting_orders is False else None


def _array(value: object) -> list[Any]:
    """Most of Gamma's arrays are JSON within a string."""
    if isinstance(value, str) and value:
        value = msgspec.json.decode(value)
    return value if isinstance(value, list) else []


def _text(value: object) -> str | None:
    return value[:MAX_TEXT] if isinstance(value, str) and value else None


def _amount(value: object) -> float | None:
    """For ranking only."""
    try:
        amount = float(value) if isinstance(value, str | int) else math.nan
    except (ValueError, OverflowError):
        return None
    return amount if 0 <= amount < math.inf else None


_spread = lru_cache(1024)(_amount)


def _exact(value: object) -> str | None:
    return _canonical(str(value)[:MAX_TEXT]) if isinstance(value, str | int | float) else None


@lru_cache(1024)
def _canonical(text: str) -> str | None:
    try:
        number = Decimal(text)
    except InvalidOperation:
        return None
    return spell(number) if number.is_finite() and number >= 0 and abs(number.adjusted()) < MAX_DIGITS else None


def _positive(value: object, below: float = math.inf) -> str | None:
    exact = _exact(value)
    return exact if exact and is_canonical(exact) and 0 < float(exact) < below else None


def _ms(value: object) -> int | None:
    return _parse_time(value[:MAX_TEXT]) if isinstance(value, str) else None


@lru_cache(4096)
def _parse_time(text: str) -> int | None:
    try:
        moment = datetime.fromisoformat(text)
        ms = round(1000 * (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp())
    except (ValueError, OverflowError):
        return None
    return ms if ms > 0 else None
