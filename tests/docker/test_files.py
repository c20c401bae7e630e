"""The compose files as Compose resolves them. Nothing is started."""

import json
import re

import pytest

from polybus.cli.up import logins
from polybus.runtime.config import load_settings
from tests.deploy.files import make_secrets
from tests.docker.images import run
from tests.docker.stack import BASE, SECURE, SIM, compose_command
from tests.support.cluster import ROOT

pytestmark = pytest.mark.docker

OURS = {"discovery", "governor", "ingestor", "worker", "prices", "trader", "bots", "notify", "recorder", "gateway"}
THEIRS = {"nats", "redis", "prometheus", "alertmanager", "grafana"}


@pytest.fixture
def resolve(tmp_path):
    (tmp_path / ".env").write_text(f"CONFIG_DIR={tmp_path}\n")
    return lambda *files: json.loads(run(*compose_command(tmp_path, files), "config", "--format=json", cwd=ROOT))


def settings_of(service):
    return load_settings(environ=service["environment"] | {"POLYBUS_CONFIG": "/dev/null"})


def test_the_default_is_production_on_polymarket(resolve):
    services = resolve(BASE)["services"]
    assert services.keys() == OURS | THEIRS
    for name in OURS:
        settings = settings_of(services[name])
        assert settings.profile == "production"
        assert settings.exchange_config.connections.ws_url.startswith("wss://ws-subscriptions-clob.polymarket.com/")
    assert len({services[name]["image"] for name in OURS}) == 1
    for name in THEIRS:
        assert re.search(r":v?\d+\.\d+\.\d+", services[name]["image"])
        assert services[name]["healthcheck"]["test"]


def test_the_simulator_shares_nothing_with_the_real_cluster(resolve, tmp_path):
    with (tmp_path / ".env").open("a") as file:
        file.write("ALERT_WEBHOOK_URL=https://example.org/real\nPOLYBUS_FOLLOW__MARKETS=real-market\n")
    real, simulated = resolve(BASE), resolve(BASE, SIM)
    assert settings_of(real["services"]["discovery"]).follow.markets == ("real-market",)
    assert real["services"]["alertmanager"]["environment"]["ALERT_WEBHOOK_URL"] == "https://example.org/real"
    assert simulated["services"]["alertmanager"]["environment"]["ALERT_WEBHOOK_URL"] == ""
    for name in OURS:
        settings = settings_of(simulated["services"][name])
        assert "polymarket.com" not in settings.exchange_config.connections.model_dump_json()
        assert settings.follow.markets == ()
    volumes = [{volume["name"] for volume in project["volumes"].values()} for project in (real, simulated)]
    assert not set.intersection(*volumes)


@pytest.mark.parametrize("files", [[BASE], [BASE, SIM], [BASE, SECURE]])
def test_only_loopback_is_published_and_everything_restarts(resolve, tmp_path, files):
    make_secrets(tmp_path)
    services = resolve(*files)["services"]
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports)
    assert not [name for name in ("redis", "worker", "ingestor") if "ports" in services[name]]
    assert {service["restart"] for service in services.values()} == {"unless-stopped"}


def test_the_secure_variant_does_not_start_without_passwords(resolve):
    with pytest.raises(AssertionError, match=r"run deploy/nats/make-secrets\.sh"):
        resolve(BASE, SECURE)


def test_live_gives_the_key_to_the_trader_alone_and_workers_no_other_password(resolve, tmp_path):
    with (tmp_path / ".env").open("a") as file:
        file.write("LIVE_KEY_FILE=/dev/null\n")
    secrets = make_secrets(tmp_path)
    services = resolve(BASE, SECURE, ROOT / "docker-compose.live.yml")["services"]
    assert [name for name, service in services.items() if "secrets" in service] == ["trader"]
    assert "--appendfsync always" in " ".join(services["redis"]["command"])
    worker = json.dumps(services["worker"]["environment"])
    known = {name for name, secret in secrets.items() if "PASSWORD" in name and secret in worker}
    assert known == {"NATS_WORKER_PASSWORD", "NATS_CONSUMER_PASSWORD", "REDIS_WORKER_PASSWORD"}


def test_each_service_has_only_the_nats_login_of_its_role(resolve, tmp_path):
    secrets = make_secrets(tmp_path)
    services = resolve(BASE, SECURE)["services"]
    for name in OURS:
        role = logins.ROLE_OF_SERVICE.get(name, "polybus")
        variables = json.dumps(services[name]["environment"])
        known = {key.split("_")[1].lower() for key, secret in secrets.items() if "NATS" in key and secret in variables}
        assert services[name]["environment"]["POLYBUS_NATS__USER"] == role
        assert known - {"consumer"} == {"trader": {"service"}, "bots": {"bots", "trader"}}.get(name, {role})


def test_the_relayer_key_goes_to_the_trader_alone(resolve, tmp_path):
    with (tmp_path / ".env").open("a") as file:
        file.write("LIVE_KEY_FILE=/dev/null\nRELAYER_KEY_FILE=/dev/null\n")
    make_secrets(tmp_path)
    services = resolve(BASE, SECURE, ROOT / "docker-compose.live.yml", ROOT / "docker-compose.relayer.yml")["services"]
    assert [name for name, service in services.items() if "secrets" in service] == ["trader"]
    assert {each["source"] for each in services["trader"]["secrets"]} == {"live_key", "relayer_key"}


def test_the_price_credentials_go_to_one_service(resolve, tmp_path):
    with (tmp_path / ".env").open("a") as file:
        file.write("PRICES_CREDENTIALS_FILE=/dev/null\n")
    services = resolve(BASE, ROOT / "docker-compose.prices.yml")["services"]
    assert [name for name, service in services.items() if "secrets" in service] == ["prices"]
    assert str(settings_of(services["prices"]).prices.credentials_file) == "/run/secrets/prices_credentials"
