"""Checks queries against a running Prometheus, which by itself takes a wrong name for a series without data."""

import re

from tests.deploy.files import dashboards, rules
from tests.deploy.monitoring import query
from tests.support.cluster import ROOT

GRAFANA_VARIABLES = {"$__rate_interval": "20s", "$__range": "30m"}
KEYWORDS = {"and", "or", "unless", "bool"}
_GROUPING = re.compile(r"\b(?:by|on|ignoring) \(([^)]*)\)")
_NOT_METRICS = re.compile(rf"\w* ?{_GROUPING.pattern}|\[\w+\]|\w+\s*\(")
_SELECTOR = re.compile(r"(?<![\w.])[A-Za-z_][\w:]*(?:\{[^}]*\})?")
_TEMPLATE_LABEL = re.compile(r"\{\{\s*(?:\$labels\.)?(\w+)\s*\}\}")


def selectors(expression):
    return set(_SELECTOR.findall(_NOT_METRICS.sub(" ", expression))) - KEYWORDS


async def faults(url, expression, template="", *, needs_data=True):
    """What is wrong with a query, and with the legend or summary that shows its labels."""
    for name, setting in GRAFANA_VARIABLES.items():
        expression = expression.replace(name, setting)
    result = await query(url, expression)
    if expression.startswith("ALERTS"):  # Prometheus's own, and empty while all is well
        return []
    found, labels = [], set()
    for selector in sorted(selectors(expression)):
        series = await query(url, selector)
        found += [] if series else [f"nothing exports {selector}"]
        labels.update(*(each["metric"] for each in series))
    wanted = {name.strip() for names in _GROUPING.findall(expression) for name in names.split(",")}
    shown = set(_TEMPLATE_LABEL.findall(template))
    found += [f"no series has the label {name}" for name in sorted((wanted | shown) - labels)]
    if needs_data and not result:
        found.append("it returns nothing")
    if any(shown - each["metric"].keys() for each in result):
        found.append("the result lacks a label that is shown")
    return found


async def all_faults(url):
    """Those of every dashboard panel, rule and documented metric, by where they are."""
    found = {}
    for name, dashboard in dashboards().items():
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                place = f"{name}: {panel['title']}: {target['refId']}"
                found[place] = await faults(url, target["expr"], target.get("legendFormat", ""))
    for rule in rules():
        summary = rule.get("annotations", {}).get("summary", "")
        found[rule.get("alert") or rule["record"]] = await faults(url, rule["expr"], summary, needs_data=False)
    for name, labels in _documented():
        found[f"docs: {name}"] = await faults(
            url, f"sum by ({labels}) (polybus_{name})" if labels else f"polybus_{name}"
        )
    return {place: each for place, each in found.items() if each}


def _documented():
    table = (ROOT / "docs/reference/monitoring.md").read_text().partition("| Of | Metrics |")[2].partition("\n\n")[0]
    names = re.findall(r"`(\w+)(?:\{([\w,]+)\})?`", table.replace("latency_seconds", "latency_seconds_bucket"))
    assert names
    return names
