"""Polymarket's names: ids, slugs, page addresses and rolling series."""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from polybus.exchange.catalogue import Name
from polybus.wire.catalogue import Kind

MAX_WINDOWS = 200

_CONDITION = re.compile(r"0x[0-9a-f]{40,64}", re.IGNORECASE)
_TOKEN = re.compile(r"[0-9]{1,80}")
_PAGE = re.compile(r"(https?://)?([a-z]+\.)?polymarket\.com/", re.IGNORECASE)
_TIMED_SERIES = re.compile(r"[a-z0-9-]{1,150}-([1-9][0-9]{0,3})([smhd])")
_START = re.compile(r"[0-9]{10}")
_UNIT_SECS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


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


def window_of(slug: str) -> Window | None:
    """Reads a slug like `btc-updown-5m-1791124200`."""
    series, _, start = slug.rpartition("-")
    if not _START.fullmatch(start) or not (secs := _window_secs(series)):
        return None
    return Window(series_name(series), 1000 * int(start), 1000 * (int(start) + secs))


def window_slugs(series: str, from_ms: int, to_ms: int) -> list[str]:
    if not (secs := _window_secs(series)):
        return []
    starts = range(from_ms // 1000 // secs * secs, to_ms // 1000 + secs + 1, secs)
    return [f"{series}-{start}" for start in starts[:MAX_WINDOWS]]


def meanings(text: str, kind: Kind) -> list[Name]:
    text = text.strip()
    if site := _PAGE.match(text):
        return _of_page(text[site.end() :], kind)
    if kind == "market" and _CONDITION.fullmatch(text):
        return [Name("id", text.lower())]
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
    """Pages are `/event/<event>[/<market>]`, maybe after a language; others, such as sports, end in a slug."""
    path = [unquote(part) for part in urlsplit(f"//host/{after_host}").path.split("/") if part]
    if not path:
        return []
    if "event" in path[:2] and (slugs := path[path.index("event") + 1 :]):
        if kind != "market":
            return _of_slug(slugs[0], kind)
        return [Name("slug", slugs[1])] if len(slugs) > 1 else [Name("event", slugs[0]), Name("slug", slugs[0])]
    if kind == "market" and "sports" in path[:2]:  # a game's main market has the slug of the game
        return [Name("event", path[-1]), Name("slug", path[-1])]
    return _of_slug(path[-1], kind)
