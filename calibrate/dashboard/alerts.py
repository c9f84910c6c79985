"""The alerts, each with its runbook."""

from dataclasses import dataclass

from calibrate.dashboard import queries as q

_WINDOW = "15m"


@dataclass(frozen=True)
class Alert:
    name: str
    expression: str
    wait: str
    summary: str
    runbook: str


def alerts(latency_seconds: float) -> list[Alert]:
    valid, everything = q.count("inputs_total", _WINDOW, q.VALID), q.count("inputs_total", _WINDOW)
    expected = f"{q.gauge('fpr_upper_bound')} * {valid}"
    half, tenth, hourly = q.share_at_most(0.5, "1h"), q.share_at_most(0.1, "1h"), q.count("p_value_count", "1h")
    return [
        Alert(
            "GuardRejectionsAboveBudget",
            # Four standard deviations and five inputs above the most that the budget explains, so that light
            # traffic does not fire it by chance.
            f"{q.count('inputs_total', _WINDOW, q.FLAGGED)} > {expected} + 4 * sqrt({expected}) + 5",
            "5m",
            "is rejecting more inputs than its false-alarm budget explains",
            """Look at the *P-value distribution* panel.

- **An attack:** only the lowest tenth has grown, the rest is level, and it began suddenly. Find the clients that get
  422 replies and limit them. Do not raise the budget, and do not refresh on this traffic.
- **Drift:** the whole distribution leans low, across all clients, often since a release or a new camera or codec.
  Look at the rejected inputs (`guard serve --review-folder`, then `guard check`). If they are honest, run
  `guard refresh` on recent trusted traffic. If it refuses, run `guard calibrate`.""",
        ),
        Alert(
            "GuardPValuesShifted",
            # Among inputs above 0.1, so that an attack alone leaves it quiet. There, 4/9 lie below 0.5.
            f"abs(({half} - {tenth}) / (1 - {tenth}) - 4 / 9) > 0.15 and {hourly} * (1 - {tenth}) > 300",
            "30m",
            "sees traffic unlike its calibration data",
            """On traffic like the calibration data, p-values are spread evenly. This alert ignores the lowest tenth,
where attacks land, so it nearly always means **drift**.

- Leaning low: expect more false alarms than the budget.
- Leaning high: the guard is more lenient than it needs to be, or one input is being repeated, as by a health check.

Find what changed, then run `guard refresh` on recent trusted traffic. If *GuardRejectionsAboveBudget* came first and
suddenly, rule out an **attack** before you refresh.""",
        ),
        Alert(
            "GuardInvalidInputs",
            f"{q.count('inputs_total', _WINDOW, q.INVALID)} > 0.01 * {everything} + 5",
            "5m",
            "is getting NaN, infinity or values outside their range",
            """The log names the first invalid input's fault.

- **A broken client** is likelier: it began with a release, and affects all of that client's requests. Usually it
  sends 0-255 to a model that takes 0-1. `guard inspect` shows the right scale.
- **An attack** is a few clients trying odd values among normal requests. Those inputs were rejected.""",
        ),
        Alert(
            "GuardPixelScaleMismatch",
            f"{q.count('underscaled_inputs_total', _WINDOW)} > 0.25 * {everything} + 5",
            "5m",
            "is getting images on the 0-1 scale, but takes another",
            """A client divides by 255 although the model does not expect it. This is **a broken client**, not an
attack or drift. The values are in range, so many are accepted, but the model's answers on them are wrong. Fix the
client; `guard inspect` shows the right scale.""",
        ),
        Alert(
            "GuardSlow",
            f"{q.latency(0.99, '5m')} > {latency_seconds:g}",
            "10m",
            f"takes more than {latency_seconds:g} s for one call in a hundred",
            """Compare *Throughput* and *Rejection rate*.

- **An attack** raises both latency and rejections: suspicious inputs get a second look, which can double the work.
- **Load** raises throughput and batch sizes alone. Add replicas.
- If neither moved, something else is using the machine.""",
        ),
        Alert(
            "GuardSilent",
            f"{q.count('inputs_total', '6h')} > 0 unless {everything} > 0",
            "5m",
            "has checked no input for 15 minutes",
            """Either no traffic arrives, or it is reaching the model **without the guard**. If the service still
answers requests, look for a release that calls the bare model or `guard.model`. Otherwise check the process, and
Prometheus's target page. Neither an attack nor drift causes this.""",
        ),
        Alert(
            "GuardDown",
            'up{job="keras-guard"} == 0',
            "2m",
            "cannot be scraped",
            """Prometheus cannot reach /metrics, so every other alert is blind. Check that the process runs. On its main
port, `guard serve` gives metrics only to its own machine: from elsewhere, use `--metrics-port`. A crash just after
a burst of traffic can be an **attack** on the server; lower `--max-body-mb` and `--max-queue`.""",
        ),
    ]
