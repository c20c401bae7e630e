"""The basket trader's own journal: what it has decided, the baskets under way, and its latest messages."""

from typing import Final

from msgspec import Struct

from polybus.trading.core.state import remember
from polybus.trading.journal import JournalEntry
from polybus.wire.accounts import Mode
from polybus.wire.orders import Approved, Executed, OrderMessage, Rejected, Sent, Settled

MAX_DECIDED: Final = 2000
STRATEGY_ACCOUNTS: Final[dict[Mode, str]] = {"paper": "strategies", "live": "strategies-live"}


class BasketDecided(JournalEntry, frozen=True):
    key: str
    decision: Approved | Sent | Rejected


class BatchPlaced(JournalEntry, frozen=True):
    """The basket's legs, or one attempt at its repair."""

    basket: str
    orders: list[str]


class BasketRefused(JournalEntry, frozen=True):
    """Its legs could not be placed."""

    basket: str
    reason: str


class BasketFinished(JournalEntry, frozen=True):
    executed: Executed


class BasketPaid(JournalEntry, frozen=True):
    settled: Settled


class OpportunityGone(JournalEntry, frozen=True):
    key: str


BasketEntry = BasketDecided | BatchPlaced | BasketRefused | BasketFinished | BasketPaid | OpportunityGone


class OpenBasket(Struct):
    decision: Approved | Sent
    orders: list[str] = []
    """One for each leg, and then those of repairs."""
    repairs: int = 0
    """Attempts whose orders were placed."""
    refusal: str | None = None


class BasketState(Struct, kw_only=True):
    baskets: dict[str, OpenBasket] = {}
    decided: dict[str, int] = {}
    """When each recent opportunity was decided, by id."""
    unfinished: dict[str, int] = {}
    """When each decided opportunity that was not seen to vanish was last heard of, by key."""
    counts: dict[str, int] = {}
    messages: list[OrderMessage] = []
    """The latest on `pm.v1.order`."""
    messages_ever: int = 0


def count_name(mode: Mode, count: str) -> str:
    return count if mode == "paper" else f"{mode}_{count}"


class BasketLedger:
    def __init__(self, state: BasketState, keep: int) -> None:
        """It keeps the last `keep` messages."""
        self.state, self._keep = state, keep

    def heard_of(self, key: str, now_us: int) -> None:
        """An opportunity goes on. That is repeated too often to be worth an entry."""
        self.state.unfinished.pop(key, None)
        remember(self.state.unfinished, key, now_us, MAX_DECIDED)

    def apply(self, entry: BasketEntry) -> list[OrderMessage]:
        state = self.state
        match entry:
            case BasketDecided(key, decision):
                remember(state.decided, decision.id, decision.sent_us, MAX_DECIDED)
                self.heard_of(key, decision.sent_us)
                if isinstance(decision, Rejected):
                    return self._note("rejected", decision)
                state.baskets[decision.id] = OpenBasket(decision)
                return self._note("approved", decision)
            case BatchPlaced():
                basket = state.baskets[entry.basket]
                basket.repairs += len(basket.orders) >= len(basket.decision.legs)
                basket.orders += entry.orders
            case BasketRefused():
                state.baskets[entry.basket].refusal = entry.reason
            case BasketFinished(executed):
                del state.baskets[executed.id]
                return self._note(executed.result, executed)
            case BasketPaid(settled):
                return self._note("settled", settled)
            case OpportunityGone():
                state.unfinished.pop(entry.key, None)
        return []

    def _note(self, count: str, message: OrderMessage) -> list[OrderMessage]:
        state, count = self.state, count_name(message.mode, count)
        state.counts[count] = state.counts.get(count, 0) + 1
        state.messages.append(message)
        state.messages_ever += 1
        del state.messages[: -self._keep]
        return [message]
