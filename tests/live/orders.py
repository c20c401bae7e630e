"""Our records and orders for the simulator's markets."""

from decimal import Decimal

from polybus.wire.accounts import Order
from polybus.wire.market import Basket, Fee, Market, Outcome


def record_of(market):
    return Market(
        market=market.id,
        group=market.event.slug,
        slug=market.slug,
        question=market.question,
        outcomes=tuple(map(Outcome, market.outcomes, market.tokens)),
        tick_size="0.01",
        min_order_size="5",
        neg_risk=market.neg_risk,
        basket=Basket(market.event.slug, len(market.event.markets)) if market.neg_risk else None,
        fee=Fee(str(market.tag.fee_rate or 0), "1"),
        state="subscribed",
        source="sim",
    )


def new_order(market, name, now, *, price, size, **fields):
    where = {"market": market.id, "slug": market.slug, "token": market.tokens[0], "outcome": market.outcomes[0]}
    times = {"created_us": int(now * 1e6), "updated_us": int(now * 1e6)}
    fields = {"side": "BUY", "time_in_force": "GTC", "price": Decimal(price), "size": Decimal(size), **fields}
    return Order(account="maker", client_id=name, mode="live", source="sim", **where, **times, **fields)
