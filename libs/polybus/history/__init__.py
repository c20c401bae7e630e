"""Every fill, payout, conversion, live order and adjustment, kept for good in SQLite."""

from typing import TYPE_CHECKING, Any

from polybus.history.database import HistoryError

if TYPE_CHECKING:
    from polybus.history.frames import conversions, fills, payouts

__all__ = ["HistoryError", "conversions", "fills", "payouts"]


def __getattr__(name: str) -> Any:
    """The data frames are imported at their first use, so that the trader and a backtest load only the store."""
    if name in ("conversions", "fills", "payouts"):
        from polybus.history import frames

        return getattr(frames, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
