import numpy as np
from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from guard import Guard
from guard.metrics import P_VALUE_BUCKETS


def outcomes(registry, name):
    kinds = ("accepted", "rejected", "flagged", "invalid")
    return [registry.get_sample_value("guard_inputs_total", {"model": name, "outcome": kind}) for kind in kinds]


def test_guards_share_a_registry_and_count_each_input_once(model, calibration, accepted, hostile, registry):
    x = np.concatenate([accepted[:4], hostile[:2], accepted[:1] * np.nan])
    Guard(model, calibration, name="a", registry=registry).warmup().check(x)
    Guard(model, calibration, name="b", mode="monitor", registry=registry).check(x)
    Guard(model, calibration, name="a", registry=registry).check(x[:1])
    assert outcomes(registry, "a") == [5, 2, 0, 1]
    assert outcomes(registry, "b") == [4, 0, 2, 1]

    def value(name, **labels):
        return registry.get_sample_value(f"guard_{name}", {"model": "a", **labels})

    assert value("detector_flags_total", detector="fusion") == 2
    assert (value("latency_seconds_count"), value("batch_size_sum"), value("p_value_count")) == (2, 8, 7)
    assert np.isfinite(value("p_value_sum"))
    assert value("fpr_budget") == 0.05 < value("fpr_upper_bound") < 0.1


def test_bulk_observation_matches_the_clients_own(model, calibration, data, registry):
    verdict = Guard(model, calibration, name="m", registry=registry).check(data.fresh.x)
    plain = CollectorRegistry()
    histogram = Histogram("guard_p_value", "", ["model"], buckets=P_VALUE_BUCKETS, registry=plain).labels("m")
    for p_value in verdict.p_value:
        histogram.observe(p_value)
    for sample in next(iter(plain.collect())).samples:
        if not sample.name.endswith("_created"):
            assert np.isclose(registry.get_sample_value(sample.name, sample.labels), sample.value)


def test_a_name_stays_text(model, calibration, registry):
    name = 'x"} 1\nforged{a="\\'
    Guard(model, calibration, name=name, registry=registry)
    families = list(text_string_to_metric_families(generate_latest(registry).decode()))
    assert {sample.labels["model"] for family in families for sample in family.samples} == {name}
