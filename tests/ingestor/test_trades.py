from polybus.ingestor.trades import Memory, Recent
from polybus.runtime.config.feed import DedupSettings


def test_a_copy_too_old_for_the_cache_is_dropped_by_its_time_unless_its_socket_is_past_it():
    memory, recent = Memory(DedupSettings(max_cache_entries=2)), Recent()
    assert all(memory.is_new(recent, f"id{ms}", 10, ms) for ms in (1, 2, 3))
    assert not any(memory.is_new(recent, f"id{ms}", 10, ms) for ms in (2, 3))
    assert len(memory) == len(recent.ids) == 2
    assert [recent.may_have_forgotten(*trade) for trade in ((1, 10), (2, 10), (1, 11))] == [True, False, False]
