"""Polymarket's names: ids, slugs, page addresses and rolling series."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import count, islice
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit
from zoneinfo import ZoneInfo

from polybus.exchange.catalogue import Name
from polybus.wire.catalogue import Kind
from polybus.wire.ids import canonical_id

MAX_WINDOWS = 200

_CONDITION = re.compile(r"0x[0-9a-f]{40,64}", re.IGNORECASE)
_TOKEN = re.compile(r"[0-9]{1,80}")
_PAGE = re.compile(r"(https?://)?([a-z]+\.)?polymarket\.com/", re.IGNORECASE)
_TIMED_SERIES = re.compile(r"[a-z0-9-]{1,150}-([1-9][0-9]{0,3})([smhd])")
_START = re.compile(r"[0-9]{10}")
_UNIT_SECS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_NEW_YORK = ZoneInfo("America/New_York")
_MIDNIGHT = datetime(1970, 1, 1)


class Window(NamedTuple):
    series: str
    start_ms: int
    end_ms: int


def series_name(text: str) -> str:
    """Gamma calls a series `btc-up-or-down-5m`, while its windows' slugs say `btc-updown-5m`."""
    return text.lower().replace("-up-or-down-", "-updown-")


def _window_secs(series: str) -> int | None:
    match = _TIMED_SERIES.fullmatch(series)
    return int(match[1]) * _UNIT_SECS[match[2]] if match else None


def _starts(secs: int, at: int) -> Iterator[int]:
    """Those of the window that is open at a Unix time, and of all later ones.

    Windows longer than an hour follow New York's clock, so the one in which that changes is longer or shorter.
    """
    if secs <= _UNIT_SECS["h"]:
        yield from count(at // secs * secs, secs)
        return
    length, local = timedelta(seconds=secs), datetime.fromtimestamp(at, _NEW_YORK).replace(tzinfo=None)
    numbers = count((local - _MIDNIGHT) // length - 1)
    starts = (int((_MIDNIGHT + number * length).replace(tzinfo=_NEW_YORK).timestamp()) for number in numbers)
    start = next(starts)
    for following in starts:
        if following > max(at, start):
            yield start
        start = following


def window_of(slug: str) -> Window | None:
    """Reads a slug like `btc-updown-5m-1791124200`."""
    series, _, start = slug.rpartition("-")
    if not _START.fullmatch(start) or not (secs := _window_secs(series)):
        return None
    opened, following = islice(_starts(secs, int(start)), 2)
    return Window(
        series_name(series), 1000 * int(start), 1000 * (following if opened == int(start) else int(start) + secs)
    )


def window_slugs(series: str, from_ms: int, to_ms: int) -> list[str]:
    if not (secs := _window_secs(series)):
        return []
    slugs = []
    for start in islice(_starts(secs, from_ms // 1000), MAX_WINDOWS):
        slugs.append(f"{series}-{start}")
        if start > to_ms // 1000:
            break
    return slugs


def meanings(text: str, kind: Kind) -> list[Name]:
    text = text.strip()
    if site := _PAGE.match(text):
        return _of_page(text[site.end() :], kind)
    if kind == "market" and _CONDITION.fullmatch(text):
        return [Name("id", canonical_id(text.lower()))]
    if kind == "market" and _TOKEN.fullmatch(text):
        return [Name("token", text), Name("slug", text)]
    return _of_slug(text, kind)


def _of_slug(slug: str, kind: Kind) -> list[Name]:
    window = window_of(slug)
    series = Name("series", window.series if window and kind == "series" else series_name(slug))
    if kind != "market":
        return [series if kind == "series" else Name("event", slug)]
    others = [Name("slug", slug), Name("event", slug)]
    if window:
        return others
    return [series, *others] if "-updown-" in series.value else [*others, series]


def _of_page(after_host: str, kind: Kind) -> list[Name]:
    """Pages are `/event/<event>[/<market>]`, maybe after a language. Those of other sections end in a slug.

    In any section, the query can select one of the page's markets.
    """
    address = urlsplit(f"//host/{after_host}")
    query = {name.lower(): values[-1] for name, values in parse_qs(address.query).items()}
    if kind == "market" and (selected := query.get("marketslug") or query.get("market")):
        return [Name("slug", selected)]
    path = [unquote(part) for part in address.path.split("/") if part]
    if not path:
        return []
    if "event" in path[:2] and (slugs := path[path.index("event") + 1 :]):
        if kind != "market":
            return _of_slug(slugs[0], kind)
        return [Name("slug", slugs[1])] if len(slugs) > 1 else [Name("event", slugs[0]), Name("slug", slugs[0])]
    names = _of_slug(path[-1], kind)
    if "market" in path[:2] or names[0].kind == "series":
        return names
    return sorted(names, key=lambda name: name.kind != "event")  # a game's main market has the slug of the game
