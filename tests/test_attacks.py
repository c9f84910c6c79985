import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calibrate import attack, evaluate
from calibrate.attacks.catalogue import CATALOGUE, attack_named
from calibrate.attacks.mixture import Mixture
from calibrate.attacks.runner import run_attack
from calibrate.attacks.target import Target
from calibrate.examples import attackable
from calibrate.intake import take_in
from calibrate.progress import Progress
from guard import GuardError
from guard.detectors.registry import BUILT_IN, choose
from tests.helpers import copy_of

# The attack, and the largest change that it may make in L-infinity.
SPECS = [
    *((f"{name}:eps=0.25", 0.25) for name in ("fgsm", "bim", "pgd", "momentum", "targeted", "autopgd", "square")),
    ("hca:eps=0.25,steps=20", 0.25),
    ("cw_linf:eps=0.25,confidence=1", 0.25),
    ("smooth:eps=0.5,sigma=1", 0.5),
    ("pgd:norm=2,eps=2.5", 1),
    ("pgd:norm=1,eps=35", 1),
    ("pgd:eps=0.25,jpeg=90", 1),
    ("deepfool:candidates=3", 1),
    ("cw:steps=5,confidence=2", 1),
    ("jsma:theta=1,share=0.3", 1),
    ("patch:share=0.2", 1),
    ("hopskipjump:steps=2,queries=20", 1),
    ("spatial:angle=50", 1),
    ("pixel:pixels=20,steps=3", 1),
    ("substitute:share=0.5,steps=400", 1),
]


@pytest.fixture(scope="module")
def scene(model, data):
    subject, dataset, _ = take_in(model, data.fresh.x, data.fresh.y, Progress(False))
    return Target(subject), dataset


def test_the_table_covers_the_catalogue():
    assert {spec.split(":")[0] for spec, _ in SPECS} == set(CATALOGUE)


@pytest.mark.parametrize(("spec", "largest"), SPECS)
def test_attacks_fool_the_model_as_8_bit_images(model, data, scene, spec, largest):
    (found,) = run_attack(*scene, np.arange(10), spec, np.random.default_rng(0), Progress(False))
    (x,) = found.x
    assert len(x) >= 2
    assert (model(x).numpy().argmax(axis=1) != data.fresh.y[found.source]).all()
    np.testing.assert_allclose(x * 255, np.rint(x * 255), atol=1e-4)
    assert np.abs(x - data.fresh.x[found.source]).max() <= largest + 0.5 / 255
    assert 0 <= x.min() <= x.max() <= 1


def test_every_training_family_fools_the_model(scene):
    target, dataset = scene
    origins, _ = attackable(target, dataset, np.arange(48))
    mixture = Mixture(target, origins, np.random.default_rng(0))
    assert set(mixture.schedule(40)) == set(mixture.families)
    for family in mixture.families:
        assert target.fooled(origins, target.delivered(origins, mixture.attack(family, origins)[-1])).sum() >= 3, family


def test_a_seed_repeats_and_leaves_the_global_generator_alone(model, data):
    before = np.random.get_state()[1].copy()
    first, second = (attack(model, data.fresh.x, attack="pgd:eps=0.2", limit=8, verbose=False) for _ in range(2))
    assert np.array_equal(first.x, second.x) and first.tried == 8
    assert np.array_equal(np.random.get_state()[1], before)


def test_cw_linf_stops_at_the_boundary(model, data):
    x, y = data.fresh.x[:32], data.fresh.y[:32]
    least, full = (attack(model, x, y, f"{name}:eps=0.3", rounded=False, verbose=False) for name in ("cw_linf", "bim"))
    assert len(least.y) > 0.7 * len(full.y) and np.median(least.l2) < 0.7 * np.median(full.l2)
    assert least.linf.max() <= 0.3 + 1e-6
    assert np.abs(least.x * 255 - np.rint(least.x * 255)).max() > 0.1
    assert (model(least.x).numpy().argmax(axis=1) != least.y).all()


def test_a_transferred_attack_follows_the_surrogate_and_is_judged_on_the_model(model, data, calibration):
    x, y, surrogate = data.fresh.x[:40], data.fresh.y[:40], copy_of(model)
    rng = np.random.default_rng(0)
    surrogate.set_weights([w * rng.uniform(0.6, 1.4, w.shape) for w in model.get_weights()])
    found = attack(model, x, y, "fgsm:eps=0.3", surrogate=surrogate, verbose=False)
    assert len(found.y) > 5 and (model(found.x).numpy().argmax(axis=1) != found.y).all()
    for crafted_on, same in ((surrogate, True), (model, False)):
        direct = attack(crafted_on, x, y, "fgsm:eps=0.3", verbose=False)
        _, here, there = np.intersect1d(found.source, direct.source, return_indices=True)
        assert len(here) and np.array_equal(found.x[here], direct.x[there]) == same
    rows = evaluate(model, calibration, x, y, attacks="fgsm:eps=0.3", surrogate=surrogate, verbose=False).attacks
    assert (rows[1].name, len(rows[1].rejected)) == ("fgsm:eps=0.3, transferred", len(found.y))


@pytest.mark.parametrize(("shape", "classes", "cause"), [((5,), 10, "same inputs"), (None, 3, "has 3 classes")])
def test_an_unlike_surrogate_is_refused(model, data, shape, classes, cause):
    shape = shape or model.input_shape[1:]
    surrogate = keras.Sequential([keras.Input(shape), keras.layers.Flatten(), keras.layers.Dense(classes)])
    with pytest.raises(GuardError, match=cause):
        attack(model, data.fresh.x[:20], surrogate=surrogate, verbose=False)


def test_levels_given_as_eps_are_refused():
    with pytest.raises(GuardError, match="eps=8/255"):
        attack_named("pgd:eps=8")


WORDS = [*CATALOGUE, *BUILT_IN, "eps", "k", "norm", "steps", "share", "inf", "nan", "1e999", "0", "-1", "8/255", "1/0"]


@settings(max_examples=400)
@given(st.lists(st.sampled_from([*WORDS, ":", ":", "=", "=", ","]) | st.text(max_size=3), max_size=9).map("".join))
def test_fuzzed_options_parse_or_give_a_guard_error(spec):
    for parse in (attack_named, choose):
        try:
            assert parse(spec)
        except GuardError as error:
            assert str(error).endswith(".")
