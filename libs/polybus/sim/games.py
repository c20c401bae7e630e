"""The start of a game, at which the venue clears the books of its markets."""

import math

from polybus.sim.catalogue import SimCatalogue, SimEvent
from polybus.sim.matching import MatchingEngine
from polybus.sim.timeline import Timeline
from polybus.sim.traffic import Traffic


class Games:
    def __init__(self, timeline: Timeline, catalogue: SimCatalogue, engine: MatchingEngine, traffic: Traffic) -> None:
        self._timeline, self._catalogue, self._engine, self._traffic = timeline, catalogue, engine, traffic

    def schedule(self, event: SimEvent, start_ms: float) -> None:
        """Set or move the start. Gamma states whole seconds, so it is rounded up to one."""
        event.game_start_ms = due_ms = 1000 * math.ceil(start_ms / 1000)
        slug = event.slug  # so that the task does not keep an event that the catalogue has forgotten

        def start_unless_moved() -> None:
            listed = self._catalogue.events.get(slug)
            if listed and listed.game_start_ms == due_ms:
                self._clear(listed)

        self._timeline.at(due_ms, start_unless_moved)

    def start_now(self, event: SimEvent) -> None:
        event.game_start_ms = self._timeline.ms // 1000 * 1000
        self._clear(event)

    def _clear(self, event: SimEvent) -> None:
        for market in event.markets:
            if maker := self._traffic.makers.get(market.id):
                self._engine.on_clear(market)
                maker.clear_and_rebuild()
