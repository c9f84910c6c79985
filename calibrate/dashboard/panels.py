"""The Grafana dashboard, built with Grafana's own SDK."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from grafana_foundation_sdk.builders import bargauge, dashboard, prometheus, text, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as models

from calibrate.dashboard import queries as q
from calibrate.dashboard.alerts import Alert

UID = "keras-guard"
DATA_SOURCE = "keras-guard-prometheus"
FIRST_RUNBOOK_ID = 100
_SOURCE = common.DataSourceRef(type_val="prometheus", uid=DATA_SOURCE)
_MODELS, _WINDOW = 'model=~"$model"', "$__rate_interval"


def dashboard_json(alerts: Sequence[Alert]) -> str:
    selector = (
        dashboard.QueryVariable("model")
        .label("Model")
        .datasource(_SOURCE)
        .query("label_values(guard_inputs_total, model)")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .include_all(True)
        .multi(True)
    )
    board = dashboard.Dashboard("keras-guard").uid(UID).refresh("30s").time("now-1h", "now").with_variable(selector)
    for number, panel in enumerate(_panels(), start=1):
        board.with_panel(panel.id(number).span(12).height(8).datasource(_SOURCE))
    for number, alert in enumerate(alerts, start=FIRST_RUNBOOK_ID):
        board.with_panel(
            text.Panel().id(number).title(f"Runbook: {alert.name}").content(alert.runbook).span(12).height(7)
        )
    return JSONEncoder(sort_keys=True, indent=2).encode(board.build())


def _with_queries(
    panel: Any, title: str, unit: str, about: str, queries: dict[str, str], *, instant: bool = False
) -> Any:
    for letter, (legend, expression) in zip("ABCDEFGHIJ", queries.items(), strict=False):
        query = prometheus.Dataquery().expr(expression).legend_format(legend).ref_id(letter)
        panel.with_target(query.instant() if instant else query)
    return panel.title(title).description(about).unit(unit).min(0)


def _panels() -> list[Any]:
    def over_time(title: str, unit: str, about: str, queries: dict[str, str]) -> Any:
        return _with_queries(timeseries.Panel(), title, unit, about, queries)

    def at_most(tenths: int) -> str:
        series = f'bucket{{le="{tenths / 10}",' if tenths < 10 else "count{"
        return f"sum(increase(guard_p_value_{series}{_MODELS}}}[$__range]))" if tenths else "0"

    tenths = {
        f"{low / 10:g}-{high / 10:g}": f"({at_most(high)} - {at_most(low)}) / {at_most(10)}"
        for low, high in pairwise(range(11))
    }
    return [
        over_time(
            "Rejection rate",
            "percentunit",
            "Of valid inputs. On clean traffic it stays near the budget. In monitor mode, flagged inputs count.",
            {
                "{{model}} rejected": q.rejection_rate(_WINDOW, _MODELS),
                "{{model}} budget": q.gauge("fpr_budget", _MODELS),
                "{{model}} upper bound": q.gauge("fpr_upper_bound", _MODELS),
            },
        ),
        _with_queries(
            bargauge.Panel().orientation(common.VizOrientation.VERTICAL),
            "P-value distribution",
            "percentunit",
            "Clean traffic gives 10% in each bar. A tall first bar is an attack; a slope is drift.",
            tenths,
            instant=True,
        ),
        over_time(
            "Outcomes",
            "cps",
            "Inputs per second.",
            {"{{model}} {{outcome}}": q.total("inputs_total", _WINDOW, _MODELS, by="outcome")},
        ),
        over_time(
            "Flags by detector",
            "cps",
            "Each flagged input counts once, for the detector that weighed most.",
            {"{{model}} {{detector}}": q.total("detector_flags_total", _WINDOW, _MODELS, by="detector")},
        ),
        over_time(
            "Latency",
            "s",
            "Of one guarded call, the model included.",
            {f"{{{{model}}}} p{share * 100:g}": q.latency(share, _WINDOW, _MODELS) for share in (0.5, 0.95, 0.99)},
        ),
        over_time(
            "Throughput",
            "cps",
            "Inputs and guarded calls per second. Their ratio is the mean batch size.",
            {
                "{{model}} inputs": q.total("inputs_total", _WINDOW, _MODELS),
                "{{model}} calls": q.total("batch_size_count", _WINDOW, _MODELS),
            },
        ),
    ]
