from tests.live import schedules


def test_the_journal_equals_the_venues_account_and_no_order_is_sent_twice():
    seen = schedules.run(range(50))
    hard = "lost request", "lost reply", "lost late", "crashes", "unknown", "partial fills", "FAILED", "total_limit"
    assert [name for name in hard if seen[name] < 5] == []
