"""The dashboard and the alerts, against promtool and against what the services really export."""

import json
import re
import subprocess
import unittest

from measure import scratch
from prometheus_client.samples import Sample

from .. import metrics
from ..site import output_of
from ..waiting import until
from .support import CHECKOUT, FleetTest, total

FOLDER = CHECKOUT / "deploy/monitoring"
ALERTS = (FOLDER / "alerts.yml").read_text()
SELECTOR = re.compile(r"\b(lamina_\w+)(?:\{([^}]*)\})?")
MATCHER = re.compile(r'(\w+)(=~|!~|=|!=)"([^"]*)"')
GROUPING = re.compile(r"by \(([^)]*)\) \((?:rate\()?(lamina_\w+)")


def dashboard_queries() -> list[str]:
    panels = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
    targets = [target for panel in panels for target in panel.get("targets", [])]
    return [target["expr"].replace("$__rate_interval", "5m") for target in targets]


class Files(unittest.TestCase):
    def test_promtool_accepts_the_configuration_and_its_rules(self) -> None:
        output_of(["promtool", "check", "config", FOLDER / "prometheus.yml"])

    def test_alerts_fire_when_they_should(self) -> None:
        output_of(["promtool", "test", "rules", FOLDER / "alerts.test.yml"])

    def test_each_alert_has_a_test_and_a_section_of_the_runbook(self) -> None:
        def names(pattern: str, text: str) -> set[str]:
            return set(re.findall(pattern + r" (Lamina\w+)", text))

        alerts = names("alert:", ALERTS)
        self.assertTrue(alerts)
        self.assertEqual(names("alertname:", (FOLDER / "alerts.test.yml").read_text()), alerts)
        self.assertEqual(names("###", (CHECKOUT / "docs/runbook.md").read_text()), alerts)

    def test_the_outcomes_that_alert_are_reasons_of_the_api(self) -> None:
        (outcomes,) = re.findall(r'outcome=~"([^"]*)"', ALERTS)
        reasons = re.findall(r'= "([A-Z_]+)"', (CHECKOUT / "proto/src/reason.rs").read_text())
        # That is the outcome of a failure with no reason.
        self.assertEqual(set(outcomes.split("|")) - set(reasons), {"FAILED"})

    def test_promtool_accepts_the_dashboards_queries(self) -> None:
        rules = [{"record": f"query:{n}", "expr": it} for n, it in enumerate(dashboard_queries())]
        with scratch() as folder:
            path = folder / "rules.yml"
            path.write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
            output_of(["promtool", "check", "rules", path])


class Exported(FleetTest):
    def test_promtool_accepts_the_metrics_and_all_that_are_named_exist(self) -> None:
        # A counter appears with its first increment, so make a lazy start and a warm one.
        (image,) = self.site.images.family("monitored", 1)
        run = ["run", "--fetch", "lazy", image.name, "--", "true"]
        self.site.lamina(self.fleet.servers[0], *run)
        until("a fault", lambda: total(self.fleet.hosts, "lamina_fault_duration_seconds_count"))
        for host in self.fleet.hosts:
            self.site.lamina(
                self.fleet.servers[0], "image", "pull", "--host", host.name, image.name
            )
        self.site.lamina(self.fleet.servers[0], *run)

        samples: list[Sample] = []
        for service in self.fleet.services:
            text = metrics.fetch(service.metrics_url)
            command = ["promtool", "check", "metrics"]
            done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
            self.assertEqual(done.returncode, 0, f"{service.name}: {done.stdout}{done.stderr}")
            target = {"job": f"lamina-{service.kind}", "instance": service.name}
            samples += [it._replace(labels=it.labels | target) for it in metrics.parse(text)]

        queries = "\n".join([ALERTS, *dashboard_queries()])
        wanted = SELECTOR.findall(queries)
        for labels, name in GROUPING.findall(queries):
            wanted += [(name, f'{label}=~".+"') for label in labels.split(", ")]
        self.assertTrue(wanted)
        missing = {
            (name, matchers)
            for name, matchers in wanted
            if not any(selects(name, matchers, sample) for sample in samples)
        }
        self.assertEqual(missing, set())


def selects(name: str, matchers: str, sample: Sample) -> bool:
    def holds(label: str, operator: str, value: str) -> bool:
        if label not in sample.labels:
            return False
        # A healthy fleet need not have had any failure.
        if label == "outcome":
            return True
        pattern = value if operator.endswith("~") else re.escape(value)
        return bool(re.fullmatch(pattern, sample.labels[label])) != operator.startswith("!")

    return sample.name == name and all(holds(*matcher) for matcher in MATCHER.findall(matchers))
