import contextlib
import subprocess

import aiohttp
import pytest
import yaml

from tests.deploy.files import render_alertmanager
from tests.deploy.monitoring import alertmanager, webhook
from tests.support.servers import program
from tests.support.waiting import until

ANNOTATIONS = {
    "summary": "The feed is offline, and no book is live",
    "runbook": "docs/reference/runbook.md#feedoffline",
}
ALERTS = [
    {"labels": {"alertname": "FeedOffline", "severity": "critical", "scope": "feed"}, "annotations": ANNOTATIONS},
    {"labels": {"alertname": "BooksNotLive", "severity": "warning", "scope": "feed"}},
]


async def raise_alerts(server):
    """Returns the state of each."""
    async with aiohttp.ClientSession(server.url, raise_for_status=True) as session:
        await session.post("/api/v2/alerts", json=ALERTS)
        listed = await (await session.get("/api/v2/alerts")).json()
    return {alert["labels"]["alertname"]: alert["status"]["state"] for alert in listed}


async def test_each_format_is_delivered_and_a_cause_hides_its_effects(tmp_path):
    with contextlib.ExitStack() as stack:
        received = {}
        for form in "", "slack", "discord":
            url, received[form] = stack.enter_context(webhook())
            await raise_alerts(stack.enter_context(alertmanager(tmp_path, url, form)))
        await until(lambda: all(received.values()))
    [plain], [slack], [discord] = received.values()
    assert [alert["annotations"] for alert in plain["alerts"]] == [ANNOTATIONS]
    line = "The feed is offline, and no book is live (docs/reference/runbook.md#feedoffline)\n"
    assert slack["attachments"][0]["text"] == discord["embeds"][0]["description"] == line


async def test_without_a_url_alerts_are_only_shown(tmp_path):
    assert yaml.safe_load(render_alertmanager().stdout)["receivers"] == [{"name": "webhook"}]
    with alertmanager(tmp_path) as server:
        assert (await raise_alerts(server))["FeedOffline"] == "active"


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        ("https://hooks.slack.com/services/T0/B0/key", "slack_configs"),
        ("https://discord.com/api/webhooks/1/key", "discord_configs"),
        ("https://example.org/hook?a=1&b=2#c", "webhook_configs"),
    ],
)
def test_the_url_chooses_the_format(url, kind):
    """The configuration is only checked, and nothing is sent."""
    config = render_alertmanager(url).stdout
    assert url in yaml.safe_load(config)["receivers"][0][kind][0].values()
    subprocess.run([program("amtool"), "check-config"], input=config, text=True, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("url", "form", "named"),
    [
        ("example.org/secret", "", "ALERT_WEBHOOK_URL"),
        ("https://example.org/secret'", "", "ALERT_WEBHOOK_URL"),
        ("https://example.org/secret\nroute: {}", "", "ALERT_WEBHOOK_URL"),
        ("https://example.org/secret", "teams", "ALERT_WEBHOOK_FORMAT"),
    ],
)
def test_a_mistake_is_named_without_showing_the_url(url, form, named):
    done = render_alertmanager(url, form)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(named)
    assert "secret" not in done.stderr
