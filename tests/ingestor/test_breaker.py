from random import Random

from polybus.ingestor.dialling import CircuitBreaker
from polybus.runtime.config.feed import PoolSettings


def wait_after_failure(breaker, **state):
    breaker.dialled(0)
    breaker.failed(0)
    state = {"unproven": 0, "no_leg": False} | state
    return next(tenths / 10 for tenths in range(1000) if breaker.allows(tenths / 10, **state))


def test_waits_double_up_to_their_limit_and_are_jittered_downward():
    breaker = CircuitBreaker(PoolSettings(breaker_failures=99), Random(1))
    waits = [wait_after_failure(breaker) for _ in range(7)]
    assert all(most / 2 <= wait <= most for wait, most in zip(waits, [1, 2, 4, 8, 16, 30, 30], strict=True))
    assert waits[-1] != waits[-2]


def test_five_failures_open_it_for_a_minute_and_then_one_dial_probes():
    breaker = CircuitBreaker(PoolSettings(), Random(1))
    assert [wait_after_failure(breaker) for _ in range(5)][-1] == 60
    assert (breaker.state(59), breaker.state(60)) == ("open", "half_open")
    assert not breaker.allows(61, unproven=1, no_leg=False)
    breaker.succeeded()
    assert breaker.state(61) == "closed" and breaker.allows(61, unproven=1, no_leg=False)


def test_a_shard_with_no_leg_dials_every_two_seconds_regardless():
    breaker = CircuitBreaker(PoolSettings(), Random(1))
    assert max(wait_after_failure(breaker, no_leg=True) for _ in range(10)) <= 2
