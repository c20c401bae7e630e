"""What a strategy is, and what it proposes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, NamedTuple, Protocol

from polybus.book import MarketView
from polybus.strategy.ladder import Ladder
from polybus.strategy.money import LOT, exact


@dataclass(frozen=True)
class Proposal:
    """Buy `size` shares from each ladder. One share of each pays at least `payout` together."""

    ladders: Sequence[Ladder]
    size: Decimal
    payout: Decimal
    exhaustive: bool = False
    """One of the ladders' markets is certain to resolve to Yes."""

    @exact
    def __post_init__(self) -> None:
        tokens = {ladder.token for ladder in self.ladders}
        if not tokens or len(tokens) != len(self.ladders):
            raise ValueError("a proposal needs at least one ladder, and each token only once")
        if not isinstance(self.size, Decimal) or not isinstance(self.payout, Decimal):
            raise TypeError("size and payout must be Decimals")
        if not self.size.is_finite() or self.size <= 0 or self.size % LOT:
            raise ValueError(f"size {self.size} is not a positive multiple of {LOT}")
        if not 0 < self.payout <= len(tokens):
            raise ValueError(f"{len(tokens)} shares cannot pay {self.payout}")


class Strategy(Protocol):
    """One instance watches one neg-risk event, or one market. It reads no clock and does no I/O."""

    def screen(self, view: MarketView, usable: bool) -> bool:
        """Note a market's new best prices, record or status, and say whether the whole group is worth a `find`.

        A market that is not `usable` is not live, has no known fee, or has left. This is on the hot path.
        """

    def find(self, views: Mapping[str, MarketView]) -> Proposal | None:
        """The best trade among the group's usable markets, which are given by condition id."""


class StrategyKind(NamedTuple):
    """An entry of the registry."""

    name: str
    scope: Literal["event", "market"]
    make: Callable[[], Strategy]
    needs_hash: bool = False
    """Nothing is announced unless every leg's book `verifies`."""
