from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from polybus.governor.planner import Announcer, Planner
from polybus.governor.shards import KEEP_SPLIT_SECS, SUSTAINED_CHECKS, TrafficHistory
from polybus.wire.market import Outcome
from tests.support.listings import by_id, make_candidate, market_id
from tests.support.settings import make_settings

MAX_MARKETS = "exchange_config.market_filter.max_markets"
MAX_SUBSCRIPTIONS = "exchange_config.market_filter.max_subscriptions"
MAX_CONNECTIONS = "exchange_config.connections.max_connections"
PER_SOCKET = "exchange_config.connections.subscriptions_per_connection"
SHARDS = "connection_pool.num_shards"


def planner_for(values, candidates=()):
    planner = Planner(make_settings({"profile": "production", **values}))
    planner.offer(by_id(candidates), 0)
    return planner


def offer(planner, candidates, now=0):
    """Subscribed markets that are not among them are filtered out."""
    planner.offer(by_id([*(make_candidate(number, None) for number in numbers(planner)), *candidates]), now)


def numbers(planner):
    return {int(market, 16) for market in planner.held}


def placement(planner):
    return {market: row.shard for market, row in planner.held.items()}


def rebalance(planner, rates, now=0):
    traffic = TrafficHistory()
    for _ in range(SUSTAINED_CHECKS):
        traffic.add({market_id(n): rate for n, rate in rates.items()}, lambda each: planner.held[each].record)
    planner.shards.rebalance(traffic, now)
    planner.apply_moves()


def test_a_better_market_displaces_a_worse_one_but_a_near_tie_does_not():
    planner = planner_for({MAX_MARKETS: 1}, [make_candidate(1, 0.50)])
    for rival, winner in ((0.54, 1), (0.56, 2), (0.46, 2), (0.45, 1)):
        planner.offer(by_id([make_candidate(1, 0.50), make_candidate(2, rival)]), 0)
        assert numbers(planner) == {winner}


def test_an_event_that_does_not_fit_is_passed_over_whole():
    event = [make_candidate(number, 0.9, basket="cup") for number in (1, 2, 3)]
    planner = planner_for({MAX_MARKETS: 3}, [*event, make_candidate(4, 0.1)])
    assert numbers(planner) == {1, 2, 3}
    planner.offer(by_id([*event, make_candidate(4, 0.1), make_candidate(5, None, followed=True)]), 0)
    assert (numbers(planner), planner.selection.choice.limited_by) == ({4, 5}, "max_markets")


def test_a_window_that_has_ended_gives_way_to_the_next_at_the_hard_limit():
    windows = [make_candidate(n, None, followed=True, series="s", end_ms=1000 * n) for n in (1, 2, 3)]
    planner = planner_for({MAX_MARKETS: 2}, windows[:2])
    planner.offer(by_id(windows), 1.5)
    assert (numbers(planner), len(planner.followed)) == ({2, 3}, 3)


def test_shards_aim_at_400_tokens_and_fill_to_500_only_when_connections_run_out():
    candidates = [make_candidate(number) for number in range(1100)]
    limits = {MAX_MARKETS: 5000, MAX_SUBSCRIPTIONS: 10_000}
    roomy, tight = planner_for(limits, candidates), planner_for(limits | {MAX_CONNECTIONS: 10}, candidates)
    assert (len(roomy.shards.shards), max(Counter(placement(roomy).values()).values())) == (6, 184)
    assert list(Counter(placement(tight).values()).values()) == [250] * 4
    assert tight.selection.choice.limited_by == "max_connections"


def test_markets_that_come_and_go_move_no_others():
    planner = planner_for({}, map(make_candidate, range(100)))
    for start in range(10, 200, 10):
        offer(planner, map(make_candidate, range(start, start + 100 + start)))
    assert (min(numbers(planner)), planner.moves) == (190, 0)


def test_an_emptied_shard_is_made_up_for_with_the_least_valuable_market():
    planner = planner_for({}, [make_candidate(number, 1 - number / 10) for number in range(5)])
    offer(planner, (make_candidate(number, 1 - number / 10) for number in (0, 1, 3, 4)))
    assert (placement(planner)[market_id(4)], planner.moves) == (2, 1)


def test_a_busy_shard_is_split_by_traffic_and_merged_again_when_connections_are_short():
    planner = planner_for({SHARDS: 1, MAX_CONNECTIONS: 6}, map(make_candidate, range(40)))
    rebalance(planner, dict.fromkeys(range(4), 150))
    assert sorted(shard.rate for shard in planner.shards.shards.values()) == [300, 300]
    assert planner.moves == 2
    rebalance(planner, {}, now=KEEP_SPLIT_SECS - 1)
    assert len(planner.shards.shards) == 2
    rebalance(planner, {}, now=KEEP_SPLIT_SECS)
    assert (len(planner.shards.shards), planner.moves) == (1, 4)


def test_the_next_window_of_a_hot_series_joins_it_on_its_own_shard():
    others = [make_candidate(number) for number in range(10)]
    windows = [make_candidate(number, None, followed=True, series="s") for number in (20, 21, 22)]
    planner = planner_for({}, [*others, *windows[:2]])
    rebalance(planner, {20: 900})
    moves = planner.moves
    offer(planner, [*others, *windows[1:], make_candidate(30)])
    rebalance(planner, {21: 900})
    own = planner.shards.shards[placement(planner)[market_id(21)]]
    assert (set(own.markets), planner.moves) == ({market_id(21), market_id(22)}, moves)


def test_a_plan_made_under_higher_limits_is_brought_within_the_new_ones():
    candidates = list(map(make_candidate, range(60)))
    planner = planner_for({SHARDS: 1, MAX_CONNECTIONS: 6, PER_SOCKET: 10})
    planner.restore(planner_for({SHARDS: 5}, candidates).rows())
    planner.offer(by_id(candidates), 0)
    assert list(Counter(placement(planner).values()).values()) == [5, 5]


def test_announces_what_changed_and_each_window_as_it_opens():
    window = make_candidate(3, None, followed=True, series="s", start_ms=5000)
    planner, announcer = planner_for({MAX_MARKETS: 2}), Announcer()

    def announcement(*candidates):
        planner.offer(by_id(candidates), 0)
        return [(kind, each.slug, each.state) for kind, each in announcer.written(planner.rows(), planner.dropped)]

    assert len(announcement(make_candidate(1, 0.9), make_candidate(2))) == 2
    assert announcement(make_candidate(1, 0.9), make_candidate(2), window) == [
        ("dropped", "market-2", "pending"),
        ("subscribed", "market-3", "subscribed"),
    ]
    assert announcement(make_candidate(1, None, state="closed"), window) == []
    assert [len(announcer.opened(ms)) for ms in (4999, 5000, 5001)] == [0, 1, 0]
    assert announcement(window) == announcer.opened(6000) == []


def candidate_of(number, score, followed):
    """Numbers from 20 are in events of four, and every seventh market has three tokens."""
    basket = f"event-{number // 4}" if number >= 20 else None
    candidate = make_candidate(number, score, followed=followed, basket=basket)
    if number % 7:
        return candidate
    record = candidate.listing.record
    record = replace(record, outcomes=(*record.outcomes, Outcome("Draw", f"{number}03")))
    return replace(candidate, listing=replace(candidate.listing, record=record))


@settings(max_examples=60)
@given(
    st.integers(1, 40),
    st.integers(2, 90),
    st.integers(1, 3),
    st.integers(2, 12),
    st.integers(2, 20),
    st.randoms(use_true_random=True),
)
def test_no_sequence_of_changes_exceeds_a_limit_or_breaks_an_event(markets, tokens, fewest, spare, per_socket, rng):
    connections = 2 * fewest + spare
    limits = {MAX_MARKETS: markets, MAX_SUBSCRIPTIONS: tokens, MAX_CONNECTIONS: connections, PER_SOCKET: per_socket}
    planner = planner_for(limits | {SHARDS: fewest, "governor.scaling.min_tokens": 2})
    for now in range(0, 25 * KEEP_SPLIT_SECS, KEEP_SPLIT_SECS):
        followed = {market for market, row in planner.held.items() if row.followed}
        action = rng.choice(["offer", "contract", "expand", "rebalance", "rescue"]) if now else "offer"
        if action == "offer":
            scores = [rng.choice([None, rng.random(), rng.random()]) for _ in range(30)]
            offered = [candidate_of(n, scores[min(n, 15 + n // 4)], n < 20 and rng.random() < 0.1) for n in range(40)]
            planner.offer(by_id(offered), 0)
        elif action == "rebalance":
            rebalance(planner, {number: rng.expovariate(1 / 150) for number in numbers(planner)}, now)
        elif action == "rescue":
            planner.shards.down = {rng.randrange(3)}
            planner.shards.rescue(planner.shards.down, planner.top_tier())
            planner.apply_moves()
        else:
            step, parity = rng.randint(1, 20), rng.randrange(2)
            if action == "expand":
                planner.selection.expand(step)
            else:
                planner.selection.contract(step, lambda record, parity=parity: int(record.market, 16) % 2 == parity)
            planner.apply_choice()

        load = Counter()
        for row in planner.held.values():
            load[row.shard] += len(row.record.outcomes)
        assert len(planner.held) <= markets and load.total() <= tokens
        assert 2 * len(load) + 2 <= connections and max(load.values(), default=0) <= per_socket
        assert len(load) >= min(fewest, len(planner.held))
        assert set(Counter(number // 4 for number in numbers(planner) if number >= 20).values()) <= {4}
        assert action == "offer" or followed <= planner.held.keys()
