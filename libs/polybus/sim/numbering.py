"""The venue's `epoch` and `seq`, under each rule that it might follow."""

import random
import re
import uuid
from collections.abc import Iterable, Sequence

from polybus.runtime.config.sim import SimSettings
from polybus.sim.catalogue import SimMarket
from polybus.sim.faults import BAD_NUMBERS, Faults
from polybus.sim.frames import Frame

SPARSE_JUMP = (2, 50)
_NUMBERS = re.compile(r',"epoch":"[^"]*","seq":"?\d+"?')


class SequenceCounters:
    """All counters. They rise whether or not an event is delivered.

    A frame passes through `stamp` when it is made, and through `text_for` once for each socket. The rule `socket`
    numbers it in the second step, and all other rules in the first.
    """

    def __init__(self, settings: SimSettings, faults: Faults) -> None:
        self._rule = settings.numbering
        self._format = ',"epoch":"%s","seq":"%d"' if settings.seq_as_text else ',"epoch":"%s","seq":%d'
        self._faults = faults
        self._random = random.Random(f"numbering {settings.seed}")
        self.restart()

    def restart(self) -> None:
        """Start every counter again under a new epoch."""
        self._epoch = self._new_epoch()
        self._counters: dict[str, int] = {}
        self._last_change_ms: dict[str, int] = {}
        self._subscriptions: dict[int, dict[str, tuple[str, int]]] = {}

    def stamp(self, market: str, frame: Frame, ms: int) -> Frame:
        """Number a `book` or a `price_change` of time `ms`, unless each socket will."""
        if self._rule == "socket":
            return frame
        if self._rule == "none":
            endings = [""] * len(frame.unnumbered)
        elif frame.kind == "book":
            endings = [self._format % (self._epoch, self._counters.get(self._key(market, frame.unnumbered[0]), 0))]
        else:
            endings = [self._format % (self._epoch, seq) for seq in self.count(market, frame.unnumbered, ms)]
        return Frame(frame.kind, frame.token, frame.text % tuple(endings), (), frame.leads_burst)

    def count(self, market: str, tokens: Sequence[str], ms: int) -> list[int]:
        """Use up the venue's numbers for one `price_change`, whose entries name `tokens`."""
        rule, counters = self._rule, self._counters
        if rule in ("socket", "none"):
            return []
        if rule == "burst":
            rises = self._last_change_ms.get(market) != ms
            self._last_change_ms[market] = ms
        else:
            rises = rule != "constant"
        step = self._step(None, market, rises)
        entries_share = rule in ("market", "burst", "constant")
        numbers: list[int] = []
        taken: dict[str, int] = {}
        for token in tokens:
            key = self._key(market, token)
            if not (entries_share and key in taken):
                taken[key] = counters[key] = counters.get(key, 0) + step
            numbers.append(taken[key])
        return numbers

    def text_for(self, socket: int, market: str, frame: Frame) -> str:
        """A frame as this socket is to get it."""
        if not frame.unnumbered:
            return frame.text
        held, step = self._subscriptions.setdefault(socket, {}), self._step(socket, market, True)
        endings = []
        for token in frame.unnumbered:
            epoch, seq = held.get(token) or (self._new_epoch(), 0)
            held[token] = epoch, seq + step
            endings.append(self._format % held[token])
        return frame.text % tuple(endings)

    def subscribe(self, socket: int, tokens: Iterable[str]) -> None:
        """Let each of these subscriptions count from the start."""
        held = self._subscriptions.get(socket, {})
        for token in tokens:
            held.pop(token, None)

    def forget_socket(self, socket: int) -> None:
        self._subscriptions.pop(socket, None)

    def forget_market(self, market: SimMarket) -> None:
        self._last_change_ms.pop(market.id, None)
        for key in (market.id, *market.tokens):
            self._counters.pop(key, None)
        for socket in self._subscriptions:
            self.subscribe(socket, market.tokens)

    def _key(self, market: str, token: str) -> str:
        return market if self._rule in ("market", "entry") else "" if self._rule == "sparse" else token

    def _step(self, socket: int | None, market: str, rises: bool) -> int:
        return self._random.randint(*SPARSE_JUMP) if self._faults.trigger("sparse_numbers", socket, market) else rises

    def _new_epoch(self) -> str:
        return str(uuid.UUID(int=self._random.getrandbits(128), version=4))


def with_bad_numbers(text: str, variant: str | None) -> str:
    return _NUMBERS.sub(BAD_NUMBERS[variant or "missing"], text)
