"""The market filter, with its reasons in plain words."""

from polybus.exchange.catalogue import Listing
from polybus.runtime.config.selection import MarketFilter

SLACK = 2
"""A subscribed market may miss a threshold by this factor, so that one near it does not come and go."""


def why_not_kind(rules: MarketFilter, members: int) -> str | None:
    """`members` are the open markets of a neg-risk event, or 1."""
    if members < 2:
        return None if rules.include_binary else "include_binary is off"
    if not rules.include_multi_outcome:
        return "include_multi_outcome is off"
    if members > rules.max_outcomes:
        return f"its event has {members} open markets, over max_outcomes ({rules.max_outcomes})"
    return None


def failed_threshold(rules: MarketFilter, listing: Listing, slack: float = 1) -> str | None:
    """The name of the first setting that the market does not meet."""
    if listing.volume_24h * slack < rules.min_volume_24h:
        return "min_volume_24h"
    if listing.liquidity * slack < rules.min_liquidity:
        return "min_liquidity"
    if listing.spread is not None and listing.spread > rules.max_spread_pct * slack:
        return "max_spread_pct"
    return None


def why_not_figures(rules: MarketFilter, listing: Listing) -> str | None:
    match failed_threshold(rules, listing):
        case "min_volume_24h":
            return (
                f"its 24 h volume of {listing.volume_24h:,.0f} is under min_volume_24h ({rules.min_volume_24h:,.12g})"
            )
        case "min_liquidity":
            return f"its liquidity of {listing.liquidity:,.0f} is under min_liquidity ({rules.min_liquidity:,.12g})"
        case "max_spread_pct":
            return f"its spread of {listing.spread:g} is over max_spread_pct ({rules.max_spread_pct:g})"
    return None
