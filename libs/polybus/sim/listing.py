"""Markets and events as the catalogue lists them, and their ids."""

import hashlib
import re
from dataclasses import dataclass, field
from typing import NamedTuple

DAY_MS = 86_400_000


class Tag(NamedTuple):
    """A topic, with the taker fee rate of its markets (None for no fees)."""

    id: int
    label: str
    fee_rate: float | None


TAGS = (Tag(84, "Weather", 0.05), Tag(74, "Science", None), Tag(1, "Sports", 0.03), Tag(120, "Finance", 0.04))
SPORTS = TAGS[2]
CRYPTO = Tag(21, "Crypto", 0.07)


@dataclass(slots=True, eq=False)
class Event:
    """A group of markets. In a neg-risk one, at most one of them wins."""

    number: int
    slug: str
    title: str
    tag: Tag
    end_ms: int
    neg_risk_id: str | None = None
    augmented: bool = False
    series: str | None = None
    start_ms: int | None = None
    markets: list["Market"] = field(default_factory=list, repr=False)
    placeholders: list["Market"] = field(default_factory=list, repr=False)

    @property
    def volume_24h(self) -> float:
        return sum(market.volume_24h for market in self.markets)

    @property
    def liquidity(self) -> float:
        return sum(market.liquidity for market in self.markets)

    @property
    def closed(self) -> bool:
        return all(market.closed for market in self.markets)

    @property
    def version(self) -> str:
        return self.markets[0].version


@dataclass(slots=True, eq=False)
class Market:
    """One market. `id` is its condition id, and `tokens` is aligned with `outcomes`."""

    number: int
    id: str
    tokens: tuple[str, str]
    slug: str
    question: str
    event: Event = field(repr=False)
    outcomes: tuple[str, str] = ("Yes", "No")
    title: str = ""
    version: str = "v1"
    volume_24h: float = 0
    liquidity: float = 0
    listed_ms: int = 0
    placeholder: bool = False
    winner: int | None = None
    closed: bool = False
    closed_quietly: bool = False

    @property
    def gamma_id(self) -> str:
        """Gamma leaves out the `00` in which a `v2` id ends on the socket."""
        return self.id[:-2] if self.version == "v2" else self.id

    @property
    def neg_risk(self) -> bool:
        return self.event.neg_risk_id is not None

    @property
    def end_ms(self) -> int:
        return self.event.end_ms

    @property
    def tag(self) -> Tag:
        return self.event.tag


# Each id but a `v2` one ends in its market's number, so a market that is generated on demand can be found from it.


def condition_id(seed: int, number: int) -> str:
    return f"0x{digest(seed, 'market', number)[:56]}{number:08x}"


def v2_condition_id(seed: int, number: int) -> str:
    return f"0x01{digest(seed, 'market', number)[:52]}{number:08x}00"


def token_id(seed: int, number: int, index: int) -> str:
    return str(int(f"{digest(seed, 'token', number, index)[:56]}{number:08x}", 16))


def number_in(name: str) -> int | None:
    """The market number that a condition id, token id or numbered slug would have."""
    if re.fullmatch(r"0x[0-9a-f]{64}", name):
        return int(name[-8:], 16)
    if digits := re.search(r"(?:^|-)([0-9]{1,78})$", name):
        return int(digits[1]) & 0xFFFFFFFF
    return None


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def slugify(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def add_market(event: Event, seed: int, number: int, question: str, slug: str, *, placeholder: bool = False) -> Market:
    """Make a market and put it in its event."""
    tokens = token_id(seed, number, 0), token_id(seed, number, 1)
    market = Market(number, condition_id(seed, number), tokens, slug, question, event, placeholder=placeholder)
    (event.placeholders if placeholder else event.markets).append(market)
    return market
