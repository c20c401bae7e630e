"""Made-up market records."""

from polybus.wire.market import Fee, Market, Outcome


def make_market(number=1, **fields):
    """Its tokens are f"{number}01" and f"{number}02"."""
    defaults = {
        "market": f"0x{number:064x}",
        "group": f"event-{number}",
        "slug": f"market-{number}",
        "question": f"Market {number}?",
        "event": f"event-{number}",
        "outcomes": (Outcome("Yes", f"{number}01"), Outcome("No", f"{number}02")),
        "tick_size": "0.01",
        "min_order_size": "5",
        "fee": Fee("0", "1"),
        "state": "subscribed",
        "source": "sim",
    }
    return Market(**defaults | fields)
