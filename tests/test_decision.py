import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard import DataError
from guard.decision import Decision, rows_needed


def fitted(draw, rows):
    known = draw(300)
    return Decision.fit(known, known, np.zeros(300, int), 2).with_threshold(draw(rows), np.zeros(rows, int))


def p_values(decision, scores, labels=None):
    return decision.p_values(decision.suspicion(scores, np.zeros(len(scores), int) if labels is None else labels))


@given(seed=st.integers(0, 10**6), detectors=st.integers(1, 8), fpr=st.sampled_from([0.01, 0.05, 0.2]))
def test_any_number_of_detectors_share_one_budget(seed, detectors, fpr):
    rng = np.random.default_rng(seed)
    scales = 10.0 ** rng.uniform(-3, 4, detectors)

    def draw(rows):
        return (rng.standard_t(3, (rows, detectors)) * scales).astype(np.float32)

    rates = [(p_values(fitted(draw, 499), draw(500)) <= fpr).mean() for _ in range(30)]
    assert abs(np.mean(rates) - fpr) < 4 * np.sqrt(2 * fpr * (1 - fpr) / 500 / 30)


@given(seed=st.integers(0, 10**6), levels=st.integers(1, 4))
def test_tied_scores_never_exceed_the_budget(seed, levels):
    rng = np.random.default_rng(seed)
    decision = fitted(lambda rows: rng.integers(levels, size=(rows, 2)).astype(np.float32), 400)
    assert (p_values(decision, rng.integers(levels, size=(400, 2)).astype(np.float32)) > 0.01).all()
    assert p_values(decision, np.array([[0, 50]], np.float32))[0] == 1 / 401


def test_p_is_one_plus_the_count_at_least_as_suspicious_over_n_plus_one():
    decision = fitted(lambda rows: np.arange(rows, dtype=np.float32)[:, None], 99)
    scores = np.array([[1e6], [98], [94.5], [94], [-5]], np.float32)
    assert p_values(decision, scores).tolist() == [0.01, 0.02, 0.05, 0.06, 1.0]
    assert (decision.suspicion(scores, np.zeros(5, int)) > decision.threshold(0.05)).tolist() == [1, 1, 1, 0, 0]
    assert rows_needed(0.01) == 99
    with pytest.raises(DataError, match="at least 199"):
        decision.interval(0.005)


def test_the_reason_is_the_most_surprised_detector_whatever_its_scale():
    rng = np.random.default_rng(0)
    decision = fitted(lambda rows: (rng.standard_normal((rows, 2)) * [1000, 0.001]).astype(np.float32), 400)
    assert decision.surprise(np.array([[5000, 0.009], [9000, 0.005]])).argmax(axis=1).tolist() == [1, 0]


def test_the_interval_covers_the_true_rate():
    rng = np.random.default_rng(0)
    decisions = [fitted(lambda rows: rng.random((rows, 1), np.float32), 400) for _ in range(200)]
    grid = np.linspace(0, 1, 5000, dtype=np.float32)[:, None]
    low, high = decisions[0].interval(0.05)
    assert 0.9 < np.mean([low < (p_values(decision, grid) <= 0.05).mean() < high for decision in decisions]) < 0.99


def test_a_rare_class_does_not_absorb_the_false_alarms():
    rng = np.random.default_rng(0)

    def draw(rows):
        labels = (rng.random(rows) < 0.02).astype(int)
        return (rng.standard_normal(rows) + 5 * labels).astype(np.float32)[:, None], labels

    known = draw(1500)
    decision = Decision.fit(known[0], *known, 2).with_threshold(*draw(2000))
    scores, labels = draw(20_000)
    rejected = p_values(decision, scores, labels) <= 0.05
    assert rejected[labels == 1].mean() < 0.25 and 0.035 < rejected.mean() < 0.065
