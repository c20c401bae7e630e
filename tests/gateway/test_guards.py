import pytest

from polybus.gateway.server import refusal
from polybus.gateway.service import shareable_url
from polybus.runtime.config import ConfigError
from tests.support.settings import make_settings

HOSTS = make_settings({"gateway.allowed_hosts": "Desk.test, [fd00::2]"}).gateway.hosts
OWN = {"Host": "localhost:8080"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (OWN, None),
        ({"Host": "[::1]:9000"}, None),
        ({"Host": "[fd00::2]"}, None),
        ({"Host": "DESK.test", "Origin": "https://desk.test"}, None),
        (OWN | {"Origin": "http://localhost:8080", "Sec-Fetch-Site": "same-origin"}, None),
        ({}, 421),
        ({"Host": "other.test:8080", "Origin": "http://other.test:8080"}, 421),
        ({"Host": "localhost.other.test"}, 421),
        ({"Host": "localhost:80@other.test"}, 421),
        (OWN | {"Origin": "http://other.test"}, 403),
        (OWN | {"Origin": "http://localhost:3000"}, 403),
        (OWN | {"Origin": "null"}, 403),
        (OWN | {"Sec-Fetch-Site": "cross-site"}, 403),
        (OWN | {"Content-Length": "1"}, 413),
        (OWN | {"Transfer-Encoding": "chunked"}, 413),
    ],
)
def test_who_is_let_in(headers, status):
    refused = refusal("/api/v1/status", headers, HOSTS)
    assert (refused and refused.status) == status


def test_another_site_may_link_to_the_page():
    assert refusal("/", OWN | {"Sec-Fetch-Site": "cross-site"}, HOSTS) is None


@pytest.mark.parametrize("name", ["http://desk.test", "desk.test:8080", "*"])
def test_an_allowed_host_that_could_never_match_stops_the_start(name):
    with pytest.raises(ConfigError, match=r"gateway\.allowed_hosts"):
        make_settings({"gateway.allowed_hosts": name})


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("nats://me:secret@127.0.0.1:5000", "nats://127.0.0.1:5000"),
        ("nats://secret@127.0.0.1:4222", None),
        ("nats://nats:4222", None),
    ],
)
def test_snippets_name_only_a_local_server_and_never_a_secret(url, shown):
    assert shareable_url(url) == shown
