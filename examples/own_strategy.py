"""A strategy that runs inside the workers. polybus prices, confirms, publishes and closes what it proposes.

PYTHONPATH=examples POLYBUS_STRATEGIES__ENABLED=no_basket,own_strategy:TwoFavourites polybus up --demo
"""

from decimal import Decimal

from polybus.strategy import Ladder, Proposal, best_size


class TwoFavourites:
    """No on the two likeliest members of a neg-risk event pays at least 1, and has only two legs that can fail."""

    name = "two_favourites"
    scope = "event"

    def __init__(self):
        self.asks = {}  # by market: the best ask of No, the market and the token

    def screen(self, view, usable):
        """Is called whenever one market changes. Returns whether `find` is worth calling for its event."""
        token = next((outcome.token for outcome in view.record.outcomes if outcome.name == "No"), None)
        ask = view.books[token].ask if usable and token else None
        if ask:
            self.asks[view.record.market] = Decimal(ask[0]), view.record.market, token
        else:
            self.asks.pop(view.record.market, None)
        return len(self.asks) > 1 and sum(price for price, _, _ in self.cheapest()) < 1

    def find(self, views):
        """Proposes the two legs at the size that earns most, or nothing."""
        ladders = [Ladder(views[market], token) for _, market, token in self.cheapest()]
        size = best_size(ladders)
        return Proposal(ladders, size, payout=Decimal(1)) if size else None

    def cheapest(self):
        return sorted(self.asks.values())[:2]
