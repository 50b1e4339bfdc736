"""Validation of what a Python environment's `reset` and `step` return. Valid batches take one NumPy call a field."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped

from manyways.core.errors import InputError
from manyways.core.observation_validation import format_value, to_numeric_array

STEP_FIELDS = ("obs", "reward", "terminated", "truncated", "info")
_RESET_FIELDS = ("obs", "info")
SUCCESS_KEYS = ("is_success", "success")
_OLD_API_HINT = "Code for the old Gym API needs porting to Gymnasium's, or Shimmy's GymV21CompatibilityV0 wrapper."


class StepBatch(NamedTuple):
    """Validated results of several instances or agents. Observations are validated when they are flattened."""

    observations: Sequence[Any]
    reward: Float[np.ndarray, " batch"]
    terminated: Bool[np.ndarray, " batch"]
    truncated: Bool[np.ndarray, " batch"]
    infos: Sequence[Mapping[str, Any]]


def call_reset(env: Any, **arguments: Any) -> tuple[Any, Mapping[Any, Any]]:
    """Return the validated (obs, info) of `env.reset(**arguments)`."""
    try:
        result = env.reset(**arguments)
    except TypeError as error:
        if "reset() got an unexpected keyword argument" not in str(error):
            raise
        raise InputError(f"`reset` must accept `seed` and `options`, but {error}. {_OLD_API_HINT}") from error
    obs, info = unpack_result(result, "reset", _RESET_FIELDS)
    return obs, validate_mapping(info, "reset", "info")


def unpack_result(result: object, method_name: str, field_names: Sequence[str]) -> Sequence[Any]:
    if isinstance(result, (tuple, list)) and len(result) == len(field_names):
        return result
    actual = f"{len(result)} values" if isinstance(result, tuple) else format_value(result)
    raise InputError(f"`{method_name}` must return ({', '.join(field_names)}); got {actual}. {_OLD_API_HINT}")


def validate_mapping(value: object, method_name: str, field_name: str) -> Mapping[Any, Any]:
    if not isinstance(value, (dict, Mapping)):  # `dict` first, because the check against an ABC is slow
        raise InputError(f"`{method_name}` returned {field_name} = {format_value(value)}; expected a dict.")
    return value


def validate_step_results(results: Sequence[Any], agents: Sequence[Any] | None = None) -> StepBatch:
    """Validate one (obs, reward, terminated, truncated, info) for each instance, or for each of `agents`."""
    try:
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
    except (TypeError, ValueError):
        for result in results:
            unpack_result(result, "step", STEP_FIELDS)
        raise
    if set(map(type, infos)) != {dict}:
        for index, info in enumerate(infos):
            validate_mapping(info, "step", _format_field("info", agents, index))
    return StepBatch(
        observations,
        validate_rewards(rewards, agents),
        validate_flags(terminated, "terminated", agents),
        validate_flags(truncated, "truncated", agents),
        infos,
    )


def validate_rewards(rewards: Sequence[Any], agents: Sequence[Any] | None = None) -> Float[np.ndarray, " batch"]:
    """The collector rejects NaN and infinity."""
    return _stack_scalars(rewards, "reward", "one number", agents)


def validate_flags(
    flags: Sequence[Any], field_name: str, agents: Sequence[Any] | None = None
) -> Bool[np.ndarray, " batch"]:
    array = _stack_scalars(flags, field_name, "True or False", agents)
    if array.dtype == bool:
        return array
    for index in np.flatnonzero((array != 0) & (array != 1)).tolist():
        raise _make_field_error(_format_field(field_name, agents, index), flags[index], "True or False")
    return array.astype(bool)


def read_success(info: Mapping[str, Any]) -> float:
    """Return the success flag of `info` as 0 or 1, or NaN if it has none. Any other use of these keys is ignored."""
    for key in SUCCESS_KEYS:
        if key in info and (flag := to_numeric_array(info[key])) is not None and flag.size == 1:
            return float(flag.item()) if flag.item() in (0, 1) else np.nan
    return np.nan


def _stack_scalars(
    values: Sequence[Any], field_name: str, expected: str, agents: Sequence[Any] | None
) -> Shaped[np.ndarray, " batch"]:
    array = to_numeric_array(values)
    if array is not None and array.size == len(values):
        return array.ravel()
    scalars = []
    for index, value in enumerate(values):
        scalar = to_numeric_array(value)
        if scalar is None or scalar.size != 1:
            raise _make_field_error(_format_field(field_name, agents, index), value, expected)
        scalars.append(scalar.item())
    return np.array(scalars)


def _format_field(field_name: str, agents: Sequence[Any] | None, index: int) -> str:
    return field_name if agents is None else f"{field_name}[{agents[index]!r}]"


def _make_field_error(field_name: str, value: object, expected: str) -> InputError:
    return InputError(f"`step` returned {field_name} = {format_value(value)}; expected {expected}.")
