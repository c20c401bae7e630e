"""What is in deploy/, read for the tests."""

import json
import os
import subprocess

import yaml

from tests.support.cluster import ROOT

DEPLOY = ROOT / "deploy"


def rules():
    groups = yaml.safe_load((DEPLOY / "prometheus/rules.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def dashboards():
    return {path.stem: json.loads(path.read_text()) for path in (DEPLOY / "grafana/dashboards").glob("*.json")}


def render_alertmanager(url="", form=""):
    variables = {"PATH": os.environ["PATH"], "ALERT_WEBHOOK_URL": url, "ALERT_WEBHOOK_FORMAT": form}
    return subprocess.run(["sh", DEPLOY / "alertmanager/render.sh"], env=variables, capture_output=True, text=True)


def make_secrets(folder, *names):
    """Run the users' script in `folder`, and return the variables of its .env."""
    subprocess.run(["sh", DEPLOY / "nats/make-secrets.sh", *names], cwd=folder, check=True, capture_output=True)
    return dict(line.split("=", 1) for line in (folder / ".env").read_text().splitlines())
