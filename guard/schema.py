"""Rebuild dataclasses from plain values, checking each against its annotation."""

import dataclasses
import typing
from types import NoneType, UnionType
from typing import Any


class Mismatch(Exception):
    """A value is missing or of the wrong type. The message names the field."""


def to_plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return [to_plain(item) for item in value] if isinstance(value, list) else value


def from_plain(kind: Any, value: Any, path: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is UnionType:
        (present,) = (argument for argument in arguments if argument is not NoneType)
        return None if value is None else from_plain(present, value, path)
    is_record = dataclasses.is_dataclass(kind)
    expected: Any = dict if is_record else (int, float) if kind is float else origin or kind
    if not isinstance(value, expected):
        raise Mismatch(f"has a {type(value).__name__} in the field {path!r}")
    if origin is list:
        return [from_plain(arguments[0], item, path) for item in value]
    if not is_record:
        return value
    members = {}
    for name, member in typing.get_type_hints(kind).items():
        place = f"{path}.{name}".lstrip(".")
        if name not in value:
            raise Mismatch(f"lacks the field {place!r}")
        members[name] = from_plain(member, value[name], place)
    return kind(**members)
