import os
import subprocess
import sys
from pathlib import Path

import keras
import pytest
from prometheus_client import CollectorRegistry

from calibrate import calibrate
from guard import Guard

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the review's reference values")


def quick(model, x, y=None, **options):
    """A calibration in a second: no training attacks, and no report."""
    defaults = {"detectors": "mahalanobis", "fpr": 0.05, "report": False, "verbose": False}
    return calibrate(model, x, y, **defaults | options)


def private_guard(model, calibration, **options):
    return Guard(model, calibration, registry=CollectorRegistry(), **options)


def copy_of(model, **head):
    """The same weights in a new model, optionally with another head."""
    configs = [layer.get_config() | (head if layer is model.layers[-1] else {}) for layer in model.layers]
    layers = [type(layer).from_config(config) for layer, config in zip(model.layers, configs, strict=True)]
    twin = keras.Sequential([keras.Input(model.input_shape[1:]), *layers])
    twin.set_weights(model.get_weights())
    return twin


def python(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
