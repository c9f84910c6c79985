"""Write the folder that `docker compose up` turns into Prometheus and Grafana."""

import re
from pathlib import Path
from typing import Any

import yaml

from calibrate.dashboard.alerts import Alert, alerts
from calibrate.dashboard.panels import DATA_SOURCE, FIRST_RUNBOOK_ID, UID, dashboard_json
from guard.errors import OptionError
from guard.files import new_folder

_PROMETHEUS = "127.0.0.1:9090"


def write_dashboard(folder: Path, targets: list[str], latency_seconds: float, grafana_url: str) -> None:
    if wrong := [target for target in targets if not re.fullmatch(r"(\[[\da-fA-F:]+\]|[\w.-]+):\d+", target)]:
        raise OptionError(f"A target is host:port, such as 127.0.0.1:8501. Received: {wrong[0]!r}.")
    rules = alerts(latency_seconds)
    source = {"name": "Prometheus (keras-guard)", "uid": DATA_SOURCE, "type": "prometheus", "access": "proxy"}
    provider = {"name": UID, "type": "file", "options": {"path": "/etc/grafana/dashboards"}}
    contents = {
        "compose.yaml": _compose(),
        "prometheus/prometheus.yml": {
            "global": {"scrape_interval": "15s", "evaluation_interval": "15s"},
            "rule_files": ["alerts.yml"],
            "scrape_configs": [{"job_name": "keras-guard", "static_configs": [{"targets": targets}]}],
        },
        "prometheus/alerts.yml": {"groups": [{"name": UID, "rules": _rules(rules, grafana_url.rstrip("/"))}]},
        "grafana/provisioning/datasources/keras-guard.yml": {
            "apiVersion": 1,
            "datasources": [{**source, "url": f"http://{_PROMETHEUS}"}],
        },
        "grafana/provisioning/dashboards/keras-guard.yml": {"apiVersion": 1, "providers": [provider]},
        "grafana/dashboards/keras-guard.json": dashboard_json(rules),
        "runbook.md": "# Runbook\n" + "".join(f"\n## {alert.name}\n\n{alert.runbook}\n" for alert in rules),
    }
    with new_folder(folder) as scratch:
        scratch.chmod(0o755)  # The containers read it as other users.
        for name, content in contents.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_text(
                content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False)
            )


def _rules(rules: list[Alert], grafana_url: str) -> list[dict[str, Any]]:
    return [
        {
            "alert": alert.name,
            "expr": alert.expression,
            "for": alert.wait,
            "labels": {"severity": "warning"},
            "annotations": {
                "summary": f"The guard {{{{ or $labels.model $labels.instance }}}} {alert.summary}.",
                "runbook_url": f"{grafana_url}/d/{UID}?viewPanel={panel}",
            },
        }
        for panel, alert in enumerate(rules, start=FIRST_RUNBOOK_ID)
    ]


def _compose() -> dict[str, Any]:
    # On the host's network, so that a guard on loopback can be scraped; both listen on loopback themselves.
    shared = {"network_mode": "host", "restart": "unless-stopped"}
    prometheus = {
        "image": "prom/prometheus:v2.53.0",
        "command": [
            "--config.file=/etc/prometheus/prometheus.yml",
            "--storage.tsdb.path=/prometheus",
            f"--web.listen-address={_PROMETHEUS}",
        ],
        "volumes": ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"],
    }
    grafana = {
        "image": "grafana/grafana:11.6.0",
        "environment": {"GF_SERVER_HTTP_ADDR": "127.0.0.1"},
        "volumes": [
            "./grafana/provisioning:/etc/grafana/provisioning:ro",
            "./grafana/dashboards:/etc/grafana/dashboards:ro",
            "grafana:/var/lib/grafana",
        ],
    }
    services = {"prometheus": prometheus | shared, "grafana": grafana | shared}
    return {"services": services, "volumes": {"prometheus": {}, "grafana": {}}}
