import asyncio

from polybus.client.retries import BACKOFF, RetryQueue
from tests.support.waiting import until


async def test_requests_are_few_at_a_time_and_a_failed_one_waits():
    asked, answer = [], asyncio.Event()

    async def attempt(market):
        asked.append(market)
        await answer.wait()
        return False

    queue = RetryQueue(attempt, at_once=3)
    task = asyncio.create_task(queue.run())
    for market in "abcdeaa":
        queue.want(market, 0)
    assert await until(lambda: asked) == list("abc")
    answer.set()
    await until(lambda: not queue.on_first_try)
    now = asyncio.get_running_loop().time()
    queue.want("a", now - 60)
    queue.want("b", now + BACKOFF.most)
    await until(lambda: len(asked) > 5)
    assert asked == list("abcdeb")
    task.cancel()
