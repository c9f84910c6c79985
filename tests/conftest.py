from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from prometheus_client import CollectorRegistry

from calibrate import attack, calibrate
from calibrate.demo import digits, train_classifier
from guard import Guard

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def no_race():
    """Racing XLA adds seconds to every warm-up. It runs in test_racing.py, and in each server that a test starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("guard.racing._SMALL_SECONDS", 0)
        yield


@pytest.fixture(scope="session")
def data():
    x, y = digits()
    parts = {"train": slice(0, 600), "clean": slice(600, 1400), "fresh": slice(1400, None)}
    return SimpleNamespace(**{name: SimpleNamespace(x=x[rows], y=y[rows]) for name, rows in parts.items()})


@pytest.fixture(scope="session")
def model(data):
    return train_classifier(data.train.x, data.train.y)


@pytest.fixture(scope="session")
def calibration(model, data):
    return calibrate(model, data.clean.x, data.clean.y, fpr=0.05, verbose=False)


@pytest.fixture(scope="session")
def attacked(model, data):
    return attack(model, data.fresh.x[:128], data.fresh.y[:128], "pgd:eps=0.2", verbose=False)


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture(scope="session")
def guard(model, calibration):
    return Guard(model, calibration, registry=CollectorRegistry())


@pytest.fixture(scope="session")
def accepted(guard, data):
    """Clean inputs that are nowhere near the threshold."""
    return data.fresh.x[guard.check(data.fresh.x).p_value > 0.2]


@pytest.fixture(scope="session")
def hostile(guard, attacked):
    return attacked.x[guard.check(attacked.x).p_value < 0.01]


@pytest.fixture(scope="session")
def files(tmp_path_factory, model, calibration, data, attacked):
    folder = tmp_path_factory.mktemp("files")
    names = ("digits.keras", "guard.joblib", "clean.npz", "fresh.npz", "attacked.npz")
    paths = SimpleNamespace(**{name.split(".")[0].replace("digits", "model"): folder / name for name in names})
    model.save(paths.model)
    calibration.save(paths.guard)
    attacked.save(paths.attacked)
    np.savez(paths.clean, **vars(data.clean))
    np.savez(paths.fresh, **vars(data.fresh))
    return paths
