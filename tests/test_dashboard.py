"""The generated files against a real Prometheus and promtool. Grafana itself is not run."""

import json
import shutil
import subprocess
import time

import httpx
import numpy as np
import pytest
import yaml

from benchmarks.servers import GUARD, running
from calibrate.dashboard.files import write_dashboard
from tests.test_serving import PREDICT, npy, until

needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")


def written(folder, target="127.0.0.1:8501"):
    write_dashboard(folder, [target], 1, "http://localhost:3000")
    rules = yaml.safe_load((folder / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
    return json.loads((folder / "grafana/dashboards/keras-guard.json").read_text()), rules


def test_the_files_refer_to_each_other(tmp_path):
    board, rules = written(tmp_path)
    panels = {panel["id"]: panel for panel in board["panels"]}
    for rule in rules:
        assert panels[int(rule["annotations"]["runbook_url"].split("=")[1])]["title"] == f"Runbook: {rule['alert']}"
    (source,) = yaml.safe_load((tmp_path / "grafana/provisioning/datasources/keras-guard.yml").read_text())[
        "datasources"
    ]
    assert {panel["datasource"]["uid"] for panel in board["panels"] if panel.get("targets")} == {source["uid"]}
    for service in yaml.safe_load((tmp_path / "compose.yaml").read_text())["services"].values():
        assert all((tmp_path / volume.split(":")[0]).is_dir() for volume in service["volumes"] if volume[0] == ".")
    assert [variable["name"] for variable in board["templating"]["list"]] == ["model"]


def traffic(accepted=950, rejected=50, invalid=0, underscaled=0, low=(0.1, 0.5), slow=0, minutes=120, up=1):
    """Two hours of series, from counts for each minute. `low` holds the shares of p-values up to 0.1 and 0.5."""
    valid = accepted + rejected
    rates = {
        'inputs_total{model="m",outcome="accepted"}': accepted,
        'inputs_total{model="m",outcome="rejected"}': rejected,
        'inputs_total{model="m",outcome="invalid"}': invalid,
        'underscaled_inputs_total{model="m"}': underscaled,
        'p_value_bucket{model="m",le="0.1"}': valid * low[0],
        'p_value_bucket{model="m",le="0.5"}': valid * low[1],
        'p_value_count{model="m"}': valid,
        'latency_seconds_bucket{model="m",le="0.1"}': 100 - slow,
        'latency_seconds_bucket{model="m",le="5.0"}': 100,
        'latency_seconds_bucket{model="m",le="+Inf"}': 100,
    }
    values = {f"guard_{name}": f"0+{rate}x{minutes} {rate * minutes}+0x{121 - minutes}" for name, rate in rates.items()}
    values |= {'guard_fpr_upper_bound{model="m"}': "0.06+0x120", 'up{job="keras-guard",instance="m"}': f"{up}+0x120"}
    return [{"series": name, "values": text} for name, text in values.items()]


SCENARIOS = [
    (None, {}),
    (None, {"accepted": 1, "rejected": 0.2}),
    ("GuardRejectionsAboveBudget", {"rejected": 400, "low": (0.33, 0.63)}),
    ("GuardPValuesShifted", {"low": (0.12, 0.75)}),
    ("GuardPValuesShifted", {"rejected": 10, "low": (0.03, 0.2)}),
    ("GuardInvalidInputs", {"invalid": 40}),
    ("GuardPixelScaleMismatch", {"underscaled": 600}),
    ("GuardSlow", {"slow": 10}),
    ("GuardSilent", {"minutes": 80}),
    ("GuardDown", {"up": 0}),
]


@needs_prometheus
def test_each_alert_fires_on_its_own_fault_and_on_no_other(tmp_path):
    _, rules = written(tmp_path)
    assert {name for name, _ in SCENARIOS} == {None, *(rule["alert"] for rule in rules)}

    def case(name, changes):
        firing = [{"labels": f'{{alertname="{name}"}}', "value": 1}] if name else []
        check = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "119m",
            "exp_samples": firing,
        }
        return {"interval": "1m", "input_series": traffic(**changes), "promql_expr_test": [check]}

    tests = {"rule_files": ["alerts.yml"], "evaluation_interval": "1m", "tests": [case(*each) for each in SCENARIOS]}
    (tmp_path / "prometheus/tests.yml").write_text(yaml.safe_dump(tests))
    for command in (["check", "config", "prometheus.yml"], ["test", "rules", "tests.yml"]):
        done = subprocess.run(["promtool", *command], cwd=tmp_path / "prometheus", capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


@needs_prometheus
def test_every_panel_shows_the_traffic_that_was_sent(files, guard, data, hostile, tmp_path):
    x = np.concatenate([data.fresh.x[:70], hostile[:25], hostile[:5] * np.nan])
    verdict = guard.check(x)
    rejected = int(verdict.rejected.sum()) - 5
    with running(*GUARD, "serve", files.model, files.guard, "--port", "{port}") as server:
        board, _ = written(tmp_path / "out", f"127.0.0.1:{server.port}")
        config = tmp_path / "out/prometheus/prometheus.yml"
        config.write_text(config.read_text().replace("15s", "250ms"))
        flags = (
            f"--config.file={config}",
            f"--storage.tsdb.path={tmp_path}/db",
            "--web.listen-address=127.0.0.1:{port}",
        )
        with running("prometheus", *flags, ready="/-/ready") as prometheus:

            def query(expression):
                for variable, value in {"$model": "digits", "$__rate_interval": window, "$__range": window}.items():
                    expression = expression.replace(variable, value)
                return httpx.get(f"{prometheus.url}/api/v1/query", params={"query": expression}).json()["data"][
                    "result"
                ]

            window = ""
            until(lambda: query("guard_inputs_total"))
            started = time.monotonic()
            time.sleep(3)
            with httpx.Client(base_url=server.url) as client:
                statuses = [client.post(PREDICT, content=npy(row[None])).status_code for row in x]
            until(lambda: query("sum(guard_inputs_total) == 100"))
            time.sleep(1)
            seconds = int(time.monotonic() - started)
            window = f"{seconds}s"
            shown = {
                (
                    panel["title"],
                    " ".join([target["legendFormat"].split(" ")[-1].strip("{}"), *series["metric"].values()]),
                ): float(series["value"][1])
                for panel in board["panels"]
                for target in panel.get("targets", ())
                for series in query(target["expr"])
            }
            assert not query("ALERTS{alertname='GuardDown'}")
        mean_latency = server.metric("guard_latency_seconds_sum") / 100
    assert statuses.count(422) == rejected + 5
    assert shown["Rejection rate", "rejected digits"] == pytest.approx(rejected / 95, rel=0.02)
    assert shown["Rejection rate", "budget digits"] == 0.05 < shown["Rejection rate", "bound digits"]
    for key, count in {
        ("Outcomes", "outcome digits accepted"): 95 - rejected,
        ("Outcomes", "outcome digits rejected"): rejected,
        ("Outcomes", "outcome digits invalid"): 5,
        ("Flags by detector", "detector fusion digits"): rejected,
        ("Throughput", "inputs digits"): 100,
        ("Throughput", "calls digits"): 100,
    }.items():
        assert shown[key] * seconds == pytest.approx(count, rel=0.15)  # Prometheus extrapolates at a window's ends.
    tenths = [value for (title, _), value in shown.items() if title == "P-value distribution"]
    np.testing.assert_allclose(tenths, np.histogram(verdict.p_value[:95] - 1e-9, 10, (0, 1))[0] / 95, atol=0.025)
    percentiles = [shown["Latency", f"p{share} digits"] for share in (50, 95, 99)]
    assert percentiles == sorted(percentiles) and 0 < percentiles[0] < 3 * mean_latency
