import pytest

from polybus.runtime.ownership import PARTITIONS, owner_of, partition_of
from polybus.wire.market import Basket
from tests.support.markets import make_market


@pytest.mark.parametrize("size", [1, 2, 4, 7])
def test_a_newcomer_takes_about_its_share_and_nothing_else_moves(size):
    members = [f"worker-{number}" for number in range(size)]
    moved = [key for key in range(4000) if owner_of(key, members) != owner_of(key, [*members, "new"])]
    assert {owner_of(key, [*members, "new"]) for key in moved} == {"new"}
    assert len(moved) / 4000 == pytest.approx(1 / (size + 1), rel=0.12)


def test_a_basket_meets_on_one_partition_and_other_markets_spread():
    assert len({partition_of(make_market(number, basket=Basket("0xab"))) for number in range(60)}) == 1
    assert len({partition_of(make_market(number)) for number in range(1000)}) == PARTITIONS
