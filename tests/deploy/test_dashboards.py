"""What can be known of the dashboards without Grafana. test_monitoring.py runs their queries."""

from itertools import product

import pytest
import yaml

from tests.deploy.files import DEPLOY, dashboards

DASHBOARDS = dashboards()


def test_each_dashboard_has_its_own_uid():
    names = {"overview", "connections", "workers", "governor", "arbitrage", "trading"}
    assert {name: each["uid"] for name, each in DASHBOARDS.items()} == {name: f"polybus-{name}" for name in names}


@pytest.mark.parametrize("name", DASHBOARDS)
def test_panels_use_the_provisioned_source_and_do_not_overlap(name):
    [source] = yaml.safe_load((DEPLOY / "grafana/provisioning/datasources/prometheus.yml").read_text())["datasources"]
    panels, cells = DASHBOARDS[name]["panels"], []
    for panel in panels:
        assert panel["datasource"] == {"type": source["type"], "uid": source["uid"]}
        x, y, w, h = (panel["gridPos"][key] for key in "xywh")
        assert x + w <= 24
        cells += product(range(x, x + w), range(y, y + h))
    assert len(set(cells)) == len(cells)
    assert len({panel["id"] for panel in panels}) == len(panels)


@pytest.mark.parametrize("name", DASHBOARDS)
def test_a_single_figure_is_never_an_old_one(name):
    """Over a range, Grafana would go on showing the last value of a service that has died."""
    for panel in DASHBOARDS[name]["panels"]:
        if panel["type"] == "stat":
            assert all(target["instant"] and not target["range"] for target in panel["targets"])
            assert panel["fieldConfig"]["defaults"]["noValue"] == "unknown"
