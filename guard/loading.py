"""Load a model file, with Keras's safe mode on."""

import importlib
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras

from guard.errors import ModelError, OptionError


def import_modules(names: Iterable[str]) -> dict[str, Any]:
    """Run the user's modules, given as names or .py paths. Returns what they define, for Keras to look names up in."""
    defined: dict[str, Any] = {}
    for name in names:
        path = Path(name)
        folder, module_name = (str(path.resolve().parent), path.stem) if path.suffix == ".py" else (os.getcwd(), name)
        sys.path.insert(0, folder)
        try:
            module = importlib.import_module(module_name)
        except Exception as error:  # The user's own code can raise anything.
            raise OptionError(f"Cannot import {name}: {type(error).__name__}: {error}") from error
        finally:
            sys.path.remove(folder)
        defined |= {
            key: value for key, value in vars(module).items() if getattr(value, "__module__", None) == module_name
        }
    return defined


class _Keras2Depthwise(keras.layers.DepthwiseConv2D):
    """Keras 2 saved arguments for this layer that it never used, and that Keras 3 refuses."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Layer:
        unused = ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint")
        return keras.layers.DepthwiseConv2D.from_config({key: config[key] for key in config if key not in unused})


def load_model(path: Path, modules: Iterable[str] = ()) -> keras.Model:
    custom = import_modules(modules)
    if not path.exists():
        raise ModelError(f"The model file {path} does not exist.")
    if path.suffix.lower() not in (".keras", ".h5", ".hdf5") or path.name.endswith(".weights.h5"):
        raise ModelError(f"{path} is not a whole Keras model. Save one with model.save('model.keras').")
    if path.suffix != ".keras":
        custom.setdefault("DepthwiseConv2D", _Keras2Depthwise)
    try:
        return keras.saving.load_model(path, custom_objects=custom, compile=False, safe_mode=True)
    except Exception as error:  # Keras reports an unloadable file in many ways.
        raise ModelError(f"Cannot load {path}: {_cause(str(error))}") from error


def _cause(message: str) -> str:
    if names := re.findall(r"(?:Could not locate (?:class|function)|Unknown \w+(?: \w+)?:) '([^']+)'", message):
        return (
            f"it uses {names[-1]}, which Keras does not know. Pass --import MODULE, naming the module that defines it."
        )
    if "safe_mode" in message or "unsafe_deserialization" in message:
        return (
            "it holds a Lambda layer with Python code, which loading would run. Replace it with a Layer subclass, or "
            "load the model yourself and use the Python interface."
        )
    if "File not found" in message:
        return "it is damaged, or is not a .keras archive."
    return message.strip().splitlines()[-1][:400]
