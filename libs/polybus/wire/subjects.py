"""Public subject names."""

import re

PREFIX = "pm.v1"
HEALTH = f"{PREFIX}.health"
GET_BOOK = f"{PREFIX}.get.book"
GET_TOP = f"{PREFIX}.get.top"
GET_MARKET = f"{PREFIX}.get.market"
GET_SERIES = f"{PREFIX}.get.series"
GET_MARKETS = f"{PREFIX}.get.markets"
GET_STATUS = f"{PREFIX}.get.status"
FOLLOW = f"{PREFIX}.ctl.follow"
UNFOLLOW = f"{PREFIX}.ctl.unfollow"
RECYCLE = f"{PREFIX}.ctl.recycle"
HALT = f"{PREFIX}.ctl.halt"
RESUME = f"{PREFIX}.ctl.resume"

MAX_PART = 200
_UNSAFE = re.compile(r"[^a-z0-9_-]+")
_ID = re.compile(rf"[A-Za-z0-9_-]{{1,{MAX_PART}}}")


def group_name(text: str) -> str:
    """Reduce outside text to one subject part."""
    return _UNSAFE.sub("-", text.lower()).strip("-")[:MAX_PART] or "_"


def is_part(text: str) -> bool:
    """Whether an id can stand in a subject as it is."""
    return _ID.fullmatch(text) is not None


def top(group: str = "*", market: str = "*") -> str:
    return f"{PREFIX}.top.{group}.{market}"


def book(group: str = "*", market: str = "*") -> str:
    return f"{PREFIX}.book.{group}.{market}"


def trade(group: str = "*", market: str = "*") -> str:
    return f"{PREFIX}.trade.{group}.{market}"


def lifecycle(group: str = "*", market: str = "*") -> str:
    return f"{PREFIX}.market.{group}.{market}"


def price(symbol: str = "*") -> str:
    return f"{PREFIX}.price.{symbol}"


def arb(group: str = "*") -> str:
    return f"{PREFIX}.arb.{group}"


def order(group: str = "*") -> str:
    return f"{PREFIX}.order.{group}"
