"""Made-up market records."""

from polybus.wire.market import Fee, Market, Outcome
from polybus.wire.prices import PriceUpdate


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


def make_price(seq, at_us, **fields):
    defaults = {"source": "sim", "symbol": "btcusd", "kind": "twap", "window_secs": 60, "provider": "chainlink"}
    defaults |= {"epoch": 1, "seq": seq, "status": "live", "value": f"6500{seq}"}
    return PriceUpdate(**defaults | {"event_ms": at_us // 1000, "recv_us": at_us, "sent_us": at_us} | fields)
