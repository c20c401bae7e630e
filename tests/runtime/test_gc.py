import asyncio
import gc
import subprocess
import sys
import weakref

from polybus.runtime.service import gc as collector
from polybus.runtime.service.metrics import Metrics
from polybus.worker.extensions import Extensions
from tests.simulation.world import World
from tests.support.waiting import until


class Cycle:
    def __init__(self):
        self.me = self


async def test_an_old_cycle_is_freed_though_nothing_is_allocated(monkeypatch):
    monkeypatch.setattr(collector, "FULL_EVERY_SECS", 0)
    cycle = Cycle()
    gone = weakref.ref(cycle)
    gc.collect()  # makes it old
    del cycle
    assert gone()
    task = asyncio.create_task(collector.collect_regularly())
    await until(lambda: gone() is None)
    task.cancel()


async def test_new_objects_that_replace_old_ones_do_not_stay_young():
    kept = [[] for _ in range(5000)]
    gc.collect()
    for index in range(len(kept)):
        kept[index] = []

    def young():
        return {id(each) for generation in (0, 1) for each in gc.get_objects(generation)} & set(map(id, kept))

    gc.disable()
    task = asyncio.create_task(collector.collect_regularly())
    try:
        assert young()
        await until(lambda: not young(), collector.FULL_EVERY_SECS / 2)
    finally:
        task.cancel()
        gc.enable()


def test_no_collection_walks_more_than_a_small_part_of_a_large_heap():
    program = """
import gc
from polybus.runtime.service.gc import install
install()
walked = []
gc.callbacks.append(lambda phase, info: walked.append(len(gc.get_objects())))
kept = [[[]] for _ in range(1_000_000)]
gc.collect()
print(max(walked))
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 500_000


def test_dropped_markets_and_closed_legs_leave_no_cycle():
    world = World(markets=6).warm()
    observer = Extensions(world.settings, lambda *_: None, world.worker.clock, Metrics())
    world.worker.context.observer = observer
    world.run(3)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        world.ingestor.recycle({0})
        world.run(2)
        world.replan({})
        world.run(70)
        gc.collect()
        modules = {type(each).__module__ for each in gc.garbage}
        assert not {name for name in modules if name.startswith("polybus.") and ".sim." not in name}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
