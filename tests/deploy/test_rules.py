import re
import subprocess
from pathlib import Path

import yaml

from tests.deploy.files import DEPLOY, rules
from tests.support.cluster import ROOT
from tests.support.servers import program

CASES = sorted(Path(__file__).with_name("rules").glob("*.yml"))
ALERTS = [rule for rule in rules() if "alert" in rule]


def promtool(*args):
    done = subprocess.run([program("promtool"), *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_prometheus_takes_its_configuration():
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")


def test_rules_fire_when_they_should():
    promtool("test", "rules", *CASES)


def test_each_alert_is_tested_both_firing_and_quiet():
    cases = [case for path in CASES for case in yaml.safe_load(path.read_text())["tests"]]
    checks = [check for case in cases for check in case.get("alert_rule_test", ())]
    tested = {(check["alertname"], "exp_alerts" in check) for check in checks}
    assert tested == {(rule["alert"], firing) for rule in ALERTS for firing in (True, False)}


def test_each_alert_points_to_its_runbook_entry():
    entries = re.findall(r"^### (\w+)\n\n\*\*(\w+)", (ROOT / "docs/reference/runbook.md").read_text(), re.MULTILINE)
    assert entries == [(rule["alert"], rule["labels"]["severity"].title()) for rule in ALERTS]
    for rule in ALERTS:
        assert rule["annotations"]["runbook"] == f"docs/reference/runbook.md#{rule['alert'].lower()}"
