import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrate import compare
from calibrate.comparing import mmd_test


@settings(max_examples=4)
@given(st.integers(5, 40), st.integers(5, 40), st.integers(1, 20))
def test_p_values_are_even_where_nothing_differs(first, second, width):
    rng = np.random.default_rng(first)
    found = np.array(
        [mmd_test(*np.split(rng.random((first + second, width)), [first]), rng)["p_value"] for _ in range(80)]
    )
    assert (found <= 0.1).mean() < 0.22 and 0.35 < found.mean() < 0.65


def test_a_change_of_spread_alone_is_found():
    rng = np.random.default_rng(0)
    assert mmd_test(rng.normal(0, 1, (80, 4)), rng.normal(0, 2, (80, 4)), rng)["p_value"] == 0.001


def test_identical_inputs_do_not_differ():
    assert mmd_test(np.ones((9, 3)), np.ones((6, 3)), np.random.default_rng(0))["p_value"] == 1


def test_a_reference_reveals_drift_that_is_not_suspicious(model, calibration, data):
    ones = data.fresh.x[data.fresh.y == 1]
    found = compare(model, calibration, ones, data.clean.x, verbose=False)
    assert found["differs"] and found["count"] == len(ones) and found["tests"][1]["p_value"] == 0.001
