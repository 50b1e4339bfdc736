"""The keys under which a pytree class's fields are stored, declared apart from the attribute names."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)


def stored_keys(*keys: str) -> Callable[[_Class], _Class]:
    """Declare the stored key of each non-static field of a NamedTuple or an equinox module, in field order.

    Renaming a field then leaves files unchanged. Changing a key needs a migration in `manyways.storage.migrations`.
    """

    def declare(cls: _Class) -> _Class:
        field_names = _list_field_names(cls)
        if len(keys) != len(field_names) or len(set(keys)) != len(keys):
            raise TypeError(f"{cls.__name__} needs one distinct stored key for each of {field_names}; got {keys}.")
        setattr(cls, "__stored_keys__", dict(zip(field_names, keys, strict=True)))  # noqa: B010 - not in the class's type
        return cls

    return declare


def get_stored_key(cls: type, field_name: str) -> str:
    """The declared key of a field. A class that declares none, such as a user's own state, uses its field names."""
    declared: dict[str, str] = getattr(cls, "__stored_keys__", {})
    return declared.get(field_name, field_name)


def _list_field_names(cls: type) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls) if not field.metadata.get("static")]
    return list(getattr(cls, "_fields"))  # noqa: B009 - NamedTuple has no common base class
