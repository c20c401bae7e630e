import pytest

from polybus.runtime.cluster.assignment import assign, partition_of
from polybus.runtime.messages.feed import PARTITIONS
from polybus.wire.market import Basket
from tests.support.markets import make_market


@pytest.mark.parametrize("keys", [3, 8, PARTITIONS])
@pytest.mark.parametrize("size", [1, 2, 4, 7])
def test_work_is_even_and_a_newcomer_moves_little_more_than_its_share(keys, size):
    moved = 0
    for cluster in range(50):
        members = [f"member-{cluster}-{number}" for number in range(size + 1)]
        before, after = assign(range(keys), members[1:]), assign(range(keys), members)
        loads = [list(after.values()).count(member) for member in members]
        assert sum(loads) == keys and max(loads) - min(loads) <= 1
        moved += sum(before[key] != after[key] for key in range(keys))
    assert moved / 50 < 1.5 * keys / (size + 1) + 1  # keeping loads even can move one more key


def test_a_basket_meets_on_one_partition_and_other_markets_spread():
    assert len({partition_of(make_market(number, basket=Basket("0xab"))) for number in range(60)}) == 1
    assert len({partition_of(make_market(number)) for number in range(1000)}) == PARTITIONS
