from polybus.ingestor.recent import Recent, RecentCache
from polybus.runtime.config.feed import DedupSettings


def test_a_copy_too_old_for_the_cache_is_dropped_by_its_time_unless_its_socket_is_past_it():
    cache, recent = RecentCache(DedupSettings(max_cache_entries=2)), Recent()
    assert all(cache.is_new(recent, f"id{ms}", 10, ms) for ms in (1, 2, 3))
    assert not any(cache.is_new(recent, f"id{ms}", 10, ms) for ms in (2, 3))
    assert len(cache) == len(recent.ids) == 2
    assert [recent.may_have_forgotten(*trade) for trade in ((1, 10), (2, 10), (1, 11))] == [True, False, False]
