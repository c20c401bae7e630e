import re

import pytest

from polybus.exchange.sequence import SequenceRule
from polybus.ingestor import merge
from polybus.ingestor.recent import RecentCache
from polybus.worker.audit import Auditor
from polybus.worker.books import TokenBook
from polybus.worker.feed_reader import FeedReader
from polybus.worker.market import MarketState
from tests.simulation.schedules import failure

SEEDS = 300
PER_TEST = 25


@pytest.mark.parametrize("first", range(0, SEEDS, PER_TEST))
def test_schedules_of_faults(first):
    assert [found for seed in range(first, first + PER_TEST) if (found := failure(seed))] == []


@pytest.mark.parametrize("seed", [1852, 4309, 6936, 7964, 8604])
def test_schedules_that_once_failed(seed):
    assert failure(seed) is None


@pytest.mark.parametrize(
    ("owner", "name", "broken", "symptom"),
    [
        pytest.param(merge, "HOLD_SECS", 0, "lost", id="a new leg's books are taken at once"),
        pytest.param(TokenBook, "prune", lambda *_: None, "wrong book", id="consumed levels are kept"),
        pytest.param(SequenceRule, "hole", lambda *_, covered: False, "wrong book was live", id="no sequence check"),
        pytest.param(TokenBook, "lacks_best", lambda _: False, "shown by best", id="no check of best prices"),
        pytest.param(MarketState, "_refute", lambda *_: None, "none of the gaps", id="no check of later books"),
        pytest.param(Auditor, "due", lambda *_: [], "not found in time|not within", id="no audit"),
        pytest.param(FeedReader, "_make_stale", lambda *_: None, "", id="breaks in the feed are ignored"),
        pytest.param(
            RecentCache,
            "restore",
            lambda _, recent, now: recent.ids.clear(),
            "repeated",
            id="trade ids are not handed over",
        ),
    ],
)
def test_the_schedules_catch_a_broken_rule(monkeypatch, owner, name, broken, symptom):
    monkeypatch.setattr(owner, name, broken)
    assert any(re.search(symptom, found) and "AssertionError" in found for found in map(failure, range(SEEDS)) if found)
