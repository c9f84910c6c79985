"""PromQL that panels and alerts share. Each gives one series for each model."""

FLAGGED = 'outcome=~"rejected|flagged"'
INVALID = 'outcome="invalid"'
VALID = 'outcome!="invalid"'


def total(metric: str, window: str, *matchers: str, by: str = "", function: str = "rate") -> str:
    labels = ",".join(filter(None, matchers))
    return f"sum by (model{by and ', '}{by}) ({function}(guard_{metric}{{{labels}}}[{window}]))"


def count(metric: str, window: str, *matchers: str) -> str:
    return total(metric, window, *matchers, function="increase")


def rejection_rate(window: str, models: str = "") -> str:
    """Of valid inputs, since the budget is about those."""
    return f"{total('inputs_total', window, FLAGGED, models)} / {total('inputs_total', window, VALID, models)}"


def gauge(metric: str, models: str = "") -> str:
    return f"max by (model) (guard_{metric}{{{models}}})"


def share_at_most(p_value: float, window: str, models: str = "") -> str:
    below = total("p_value_bucket", window, f'le="{p_value}"', models)
    return f"{below} / {total('p_value_count', window, models)}"


def latency(quantile: float, window: str, models: str = "") -> str:
    return f"histogram_quantile({quantile}, {total('latency_seconds_bucket', window, models, by='le')})"
