"""The `name:option=value` notation that names detectors and attacks."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from guard.errors import OptionError, unknown

T = TypeVar("T")
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def split_specs(specs: str | Iterable[T]) -> list[T | str]:
    """Split `lid:k=20,bank=50,fs` into `lid:k=20:bank=50` and `fs`. Anything but text passes through."""
    found: list[T | str] = []
    for entry in [specs] if isinstance(specs, str) else specs:
        if not isinstance(entry, str):
            found.append(entry)
            continue
        for piece in filter(None, map(str.strip, entry.split(","))):
            if "=" in piece.split(":")[0] and found and isinstance(found[-1], str):
                found[-1] = f"{found[-1]}:{piece}"
            else:
                found.append(piece)
    return found


def options_of(factory: Callable[..., Any]) -> dict[str, Any]:
    """A factory's options and their defaults."""
    parameters = inspect.signature(factory).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def build(spec: str, what: str, factories: Mapping[str, Callable[..., T]]) -> T:
    """Call the factory that `spec` names. Each option is read as the type of its default."""
    name, *settings = (piece.strip() for piece in spec.replace(",", ":").split(":"))
    name = name.lower()
    if name not in factories:
        raise unknown(what, name, factories)
    defaults = options_of(factories[name])
    options = {}
    for setting in settings:
        key, equals, text = (piece.strip() for piece in setting.lower().partition("="))
        if not equals:
            raise OptionError(f"In {spec!r}, write options as name=value. Options: {', '.join(defaults) or 'none'}.")
        if key not in defaults:
            raise unknown(f"{name} option", key, defaults)
        options[key] = _value(text, defaults[key], f"{name}:{key}")
    return factories[name](**options)


def require_range(option: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise OptionError(f"{option} must be from {low:g} to {high:g}. Received: {value}.")


def _value(text: str, default: Any, option: str) -> Any:
    if isinstance(default, str):
        return text
    try:
        if isinstance(default, bool):
            return _FLAGS[text]
        if isinstance(default, int):
            return int(text)
        numerator, slash, denominator = text.partition("/")
        number = float(numerator) / (float(denominator) if slash else 1)
        if math.isnan(number):
            raise ValueError
        return number
    except (KeyError, ValueError, ZeroDivisionError):
        expected = {bool: "true or false", int: "a whole number"}.get(type(default), "a number, such as 0.03 or 8/255")
        raise OptionError(f"{option} must be {expected}. Received: {text!r}.") from None
