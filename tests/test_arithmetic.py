"""Tensor arithmetic against the review's reference values, and against scikit-learn's own answers."""

import numpy as np
import pytest
from keras import ops
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KernelDensity
from sklearn.svm import SVC, OneClassSVM

from guard.backend import to_numpy, to_tensors
from guard.detectors import lid, magnet, nss
from guard.parts import density, kernels, neighbours, squeezers
from guard.parts.features import on_grid
from guard.parts.heads import Lessons, Regression, scaled
from guard.parts.networks import apply_layer, fit_probe
from guard.parts.perceptron import Network, Perceptron
from tests.helpers import SHARED, needs_shared

RNG = np.random.default_rng(0)
LABELS = RNG.integers(3, size=300)
ROWS = (RNG.standard_normal((300, 5)) + LABELS[:, None] + 20).astype(np.float32)
QUERIES = (RNG.standard_normal((40, 5)) * 2 + 21).astype(np.float32)


def run(function, *arguments):
    return to_numpy(function(*to_tensors(list(arguments))))


def lessons():
    return Lessons(ROWS, np.where(LABELS == 2, "iterated", "clean"), ROWS, np.random.default_rng(1))


@pytest.fixture(scope="module")
def oracle():
    return dict(np.load(SHARED / "paper" / "oracles.npz"))


@needs_shared
@pytest.mark.parametrize("kind", ["rgb", "gray"])
def test_scene_statistics_match_the_review(oracle, kind):
    contrast = run(nss.normalised_contrast, oracle[kind])
    np.testing.assert_allclose(contrast, oracle[f"mscn_{kind}"].reshape(contrast.shape), atol=1e-3)
    np.testing.assert_allclose(run(nss.scene_statistics, contrast), oracle[f"nss_{kind}"], rtol=1e-3, atol=1e-4)


@needs_shared
@pytest.mark.parametrize("kind", ["rgb", "gray"])
def test_squeezers_match_the_review(oracle, kind):
    for bits in (1, 5):
        np.testing.assert_allclose(
            run(squeezers.bit_depth, oracle[kind], bits), oracle[f"bits{bits}_{kind}"], atol=1e-6
        )
    np.testing.assert_array_equal(run(squeezers.median_2x2, oracle[kind]), oracle[f"median2_{kind}"])
    np.testing.assert_allclose(squeezers.non_local_means(oracle["rgb"]), oracle["nlm_rgb"], atol=1e-6)


@needs_shared
@pytest.mark.parametrize("k", [20, 30])
@pytest.mark.parametrize(("rows", "name"), [("lid_query", "query"), ("lid_reference", "self")])
def test_lid_matches_the_review_once_the_nearest_is_dropped(oracle, k, rows, name):
    distances = run(neighbours.nearest_distances, oracle[rows], oracle["lid_reference"], k + 1)
    np.testing.assert_allclose(run(lid.intrinsic_dimension, distances[:, 1:]), oracle[f"lid_{name}_k{k}"], rtol=1e-3)


@needs_shared
def test_jensen_shannon_matches_the_review(oracle):
    np.testing.assert_allclose(run(magnet.jensen_shannon, oracle["jsd_p"], oracle["jsd_q"]), oracle["jsd"], atol=1e-6)


@pytest.mark.parametrize("head", [Regression(), kernels.SupportVectors(), kernels.SupportVectors("sigmoid", 10, 0.01)])
def test_heads_match_scikit_learn(head):
    scaler, estimator = head.estimator(lessons())
    expected = estimator.decision_function(scaled(scaler, QUERIES))
    np.testing.assert_allclose(head.evaluate(head.fit(lessons()), QUERIES), expected, atol=2e-3)


def test_one_class_matches_scikit_learn():
    expected = OneClassSVM(nu=0.1, gamma=kernels.scale_gamma(ROWS)).fit(ROWS)
    svm = kernels.fit_one_class(ROWS, 0.1)
    np.testing.assert_allclose(run(kernels.novelty, svm, QUERIES), -np.log(expected.score_samples(QUERIES)), atol=1e-4)
    np.testing.assert_allclose(
        run(kernels.decisions, svm, QUERIES)[:, 0], expected.decision_function(QUERIES), atol=1e-4
    )


def test_one_versus_rest_matches_scikit_learn():
    expected = OneVsRestClassifier(SVC(C=2, gamma=kernels.scale_gamma(ROWS))).fit(ROWS, LABELS)
    svm, _ = kernels.fit_one_versus_rest(ROWS, LABELS, 2)
    np.testing.assert_allclose(run(kernels.decisions, svm, QUERIES), expected.decision_function(QUERIES), atol=5e-3)


@pytest.mark.parametrize("classes", [2, 3])
def test_probes_match_scikit_learn(classes):
    values, labels = ROWS - 21, LABELS % classes
    expected = (
        LogisticRegression(C=0.3, max_iter=200).fit(values / values.std(), labels).predict_proba(values / values.std())
    )
    found = run(lambda probe, rows: ops.softmax(apply_layer(probe, rows)), fit_probe(values, labels)[0], values)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("label", [1, 3])
def test_density_matches_scikit_learn(label):
    centre, bandwidth = ROWS.mean(axis=0), 0.7
    state = {"centre": centre, "bank": ROWS - centre, "labels": LABELS.astype(np.int32), "bandwidth": bandwidth}
    state["counts"] = np.bincount(LABELS, minlength=4).astype(np.float32)
    members = ROWS[label == LABELS] if label in LABELS else ROWS
    # One leaf, because the tree's bounds lose precision far from the data.
    expected = KernelDensity(bandwidth=bandwidth, leaf_size=1000).fit(members).score_samples(QUERIES)
    found = run(density.log_density, state, QUERIES, np.tile(np.eye(4)[label], (40, 1)))
    np.testing.assert_allclose(found - 2.5 * np.log(2 * np.pi * bandwidth**2), expected, atol=2e-3)


@pytest.mark.parametrize("size", [8, 7, 13, 1])
def test_pooling_gives_the_calibrated_width_at_any_size(size):
    ramp = np.broadcast_to(np.linspace(0, 1, size)[:, None, None], (1, size, size, 4)).copy()
    pooled = run(on_grid, ramp, [8, 8, 4], 16)
    assert pooled.shape == (1, 2, 2, 4) and np.isclose(pooled.mean(), ramp.mean())


@pytest.mark.parametrize("gap", [1.5, 12])
def test_the_default_head_spares_harmless_changes_that_lean_towards_attacks(gap):
    """With a wide gap the floor does it, and with a narrow one the extra weight."""
    rng = np.random.default_rng(0)
    kinds = np.repeat(["clean", "harmless", "iterated"], [1000, 600, 1600])
    centres = np.column_stack([0 * (kinds == "clean"), (kinds == "harmless") + gap * (kinds == "iterated")])
    centres = np.column_stack([centres, 1.5 * (kinds == "iterated")])
    training, fresh = ((centres + rng.standard_normal(centres.shape)).astype(np.float32) for _ in range(2))

    def rejected(head):
        scores = head.evaluate(head.fit(Lessons(training, kinds, training, np.random.default_rng(1))), fresh)
        flagged = scores > np.quantile(scores[kinds == "clean"], 0.95)
        return flagged[kinds == "harmless"].mean(), flagged[kinds == "iterated"].mean()

    (plain_alarms, plain_caught), (alarms, caught) = rejected(Network()), rejected(Perceptron())
    assert alarms < plain_alarms - 0.02 and caught > plain_caught - 0.08
