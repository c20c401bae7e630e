import signal

import nats
import pytest
from hypothesis import HealthCheck, settings

from tests.support.servers import nats_server, redis_server

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def nats_url():
    with nats_server() as server:
        yield server.url


@pytest.fixture
def redis_url():
    with redis_server() as server:
        yield server.url


@pytest.fixture
async def nc(nats_url):
    """A plain connection to the test's own NATS server."""
    connection = await nats.connect(nats_url)
    yield connection
    await connection.close()
