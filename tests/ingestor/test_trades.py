from polybus.ingestor.trades import Memory, Recent
from polybus.runtime.config.feed import DedupSettings


def test_a_copy_too_old_for_the_cache_is_dropped_by_its_time():
    memory, recent = Memory(DedupSettings(max_cache_entries=2)), Recent()
    assert all(memory.is_new(recent, f"id{ms}", ms, 0, ceiling_ms=99) for ms in (1, 2, 3))
    assert not any(memory.is_new(recent, f"id{ms}", ms, 0, ceiling_ms=99) for ms in (1, 2, 3))
    assert len(memory) == len(recent.ids) == 2


def test_a_trade_from_the_far_future_does_not_shut_out_later_ones():
    memory, recent = Memory(DedupSettings(cache_ttl_secs=5)), Recent()
    memory.is_new(recent, "odd", 10**15, 0, ceiling_ms=7)
    memory.expire(6)
    assert len(memory) == 0 and memory.is_new(recent, "next", 8, 6, ceiling_ms=8)
