"""Turns keywords into a JobSpec, and refuses any value that does not suit its field."""

import numbers
import os
from collections.abc import Mapping
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from quantd._errors import InvalidArgumentError
from quantd._wire import Message, pb

# Flags whose fields have other names.
_FIELDS = {"for": "loaders", "gpu": "gpus", "set": "settings"}


def _refusal(name: str, value: object, needed: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} must be {needed}, not {value!r}")


def as_text(name: str, value: object) -> str:
    text = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    # A name that is not UTF-8 has surrogates, which do not survive this.
    if not text.strip() or "\0" in text or text.encode(errors="replace").decode() != text:
        raise _refusal(name, value, "a string or a path that is not empty, in UTF-8")
    return text


def as_texts(name: str, value: object) -> list[str]:
    """One string stands for a list of it."""
    return [as_text(name, one) for one in (value if isinstance(value, list | tuple) else [value])]


def _as_number(name: str, value: Any, kind: type[int] | type[float]) -> int | float:
    whole = isinstance(value, numbers.Integral | str)
    try:
        if not isinstance(value, bool) and (whole or kind is float):
            return kind(value)
    except (TypeError, ValueError):
        pass
    raise _refusal(name, value, "a whole number" if kind is int else "a number")


def _set(command: Message, field: Any, value: object) -> None:
    name = field.name
    if name == "settings" and isinstance(value, Mapping):
        value = [f"{as_text(name, key)}={as_text(name, one)}" for key, one in value.items()]
    if name in ("max_file_bytes", "size") and not isinstance(value, str):
        value = str(_as_number(name, value, int))
    if hasattr(getattr(command, name), "extend"):
        getattr(command, name).extend(as_texts(name, value))
    elif field.cpp_type == FieldDescriptor.CPPTYPE_STRING:
        setattr(command, name, as_text(name, value))
    elif field.cpp_type == FieldDescriptor.CPPTYPE_BOOL:
        if not isinstance(value, bool):
            raise _refusal(name, value, "True or False")
        setattr(command, name, value)
    else:
        kind = float if field.cpp_type == FieldDescriptor.CPPTYPE_DOUBLE else int
        number = _as_number(name, value, kind)
        if isinstance(number, int) and not 0 <= number < 2**63:
            raise _refusal(name, value, "from 0 to 2**63 - 1")
        setattr(command, name, number)


def arguments_of(name: str) -> list[str]:
    """The names of a command's arguments, in their order."""
    commands = pb.JobSpec.DESCRIPTOR.fields_by_name
    if name not in commands:
        raise _refusal("the command", name, f"one of {', '.join(commands)}")
    blank = getattr(pb.JobSpec(), name)
    fields = commands[name].message_type.fields
    return [one.name for one in fields if not one.has_presence and getattr(blank, one.name) == ""]


def spec_of(name: str, keywords: Mapping[str, object]) -> Message:
    """None stands for a keyword that is not given."""
    spec = pb.JobSpec()
    command = getattr(spec, name)
    command.SetInParent()
    for keyword, value in keywords.items():
        field = command.DESCRIPTOR.fields_by_name.get(_FIELDS.get(keyword, keyword))
        if field is None:
            raise InvalidArgumentError(f"{name} has no option {keyword!r}")
        if value is not None:
            _set(command, field, value)
    return spec
