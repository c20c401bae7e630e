import asyncio
import gc
import weakref

from polybus.runtime.service import gc as collector
from tests.support.waiting import until


class Cycle:
    def __init__(self):
        self.me = self


def test_the_longer_a_collection_took_the_later_comes_the_next():
    assert collector.gap_secs(0) == collector.gap_secs(0.002) == 300
    assert collector.gap_secs(0.4) > 5 * 3600


async def test_an_old_cycle_is_freed_though_nothing_is_allocated(monkeypatch):
    monkeypatch.setattr(collector, "LEAST_GAP_SECS", 0)
    cycle = Cycle()
    gone = weakref.ref(cycle)
    gc.collect()  # makes it old
    del cycle
    assert gone()
    task = asyncio.create_task(collector.collect_rarely())
    await until(lambda: gone() is None)
    task.cancel()
