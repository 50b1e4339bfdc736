"""The base class of all user settings, and operations on nested config tables."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from manyways.core.errors import InputError, make_unknown_name_error

_COUNT_PATTERN = r"(?P<number>\d+(?:\.\d+)?(?:e\+?\d\d?)?) ?(?P<suffix>[kmb]?)"
_SUFFIX_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}


def _parse_count(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(_COUNT_PATTERN, value.strip().lower().replace("_", ""))
    return Decimal(match["number"]) * _SUFFIX_MULTIPLIERS[match["suffix"]] if match else value


# An integer, which may be written 1e6, 1_000_000, "500k" or "2M".
Count = Annotated[int, BeforeValidator(_parse_count)]


class Settings(BaseModel):
    """Immutable, typed settings that reject unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], kind: str = "setting") -> Self:
        """Validate `values`. Raise an InputError for the first invalid key, calling it a `kind`."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise cls._make_input_error(error, kind) from None

    @classmethod
    def _make_input_error(cls, error: ValidationError, kind: str) -> InputError:
        details = error.errors()[0]
        key = ".".join(str(part) for part in details["loc"])
        if details["type"] == "extra_forbidden":
            return make_unknown_name_error(kind, key, cls.list_dotted_keys())
        reason = details["msg"].removeprefix("Value error, ")
        if not reason.endswith((".", "?")):
            reason += "."
        if not key:
            return InputError(reason)
        if details["type"] == "missing":
            return InputError(f"The {kind} {key!r} is required.")
        return InputError(f"Invalid {kind} {key} = {details['input']!r:.80}: {reason}")

    @classmethod
    def list_dotted_keys(cls) -> list[str]:
        """Return every field name, including those of nested settings as "table.key"."""
        keys = []
        for name, field in cls.model_fields.items():
            keys.append(name)
            for field_type in (field.annotation, *get_args(field.annotation)):
                if isinstance(field_type, type) and issubclass(field_type, Settings):
                    keys += [f"{name}.{key}" for key in field_type.list_dotted_keys()]
        return keys


def deep_merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`, merging nested tables recursively."""
    result = dict(base)
    for key, value in overrides.items():
        are_both_tables = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = deep_merge(result[key], value) if are_both_tables else value
    return result


def flatten_keys(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert {"ppo": {"epochs": 4}} to {"ppo.epochs": 4}."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten_keys(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def unflatten_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert {"ppo.epochs": 4} to {"ppo": {"epochs": 4}}."""
    result: dict[str, Any] = {}
    for key, value in settings.items():
        # The method is named diayn-star, and its table diayn_star.
        parts = key.replace("diayn-star.", "diayn_star.").split(".")
        for part in reversed(parts):
            value = {part: value}
        result = deep_merge(result, value)
    return result
