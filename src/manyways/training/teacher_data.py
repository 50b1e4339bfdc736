"""Labeled examples for behavior cloning: from a demonstrations file, or from a callable teacher."""

import inspect
import math
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import spaces
from jaxtyping import Bool, Float, Num

from manyways.core.action_layout import ActionLayout
from manyways.core.env import ArrayTree
from manyways.core.errors import InputError
from manyways.core.observation_validation import format_value, has_compatible_shape, to_numeric_array
from manyways.core.space_layout import KeyPath, Layout, get_option_counts, iterate_leaf_spaces, one_hot
from manyways.core.transition import Transition
from manyways.numerics.array_types import AnyArray
from manyways.policy.policy import PolicySpec
from manyways.policy.state import reset_policy_state

_MASK_PARAMETERS = ("action_mask", "action_masks")  # the second is sb3-contrib's name


class LabeledSteps(NamedTuple):
    stacked_obs: Num[AnyArray, "rows stacked"]  # the actor's observation, with its history
    context: Float[AnyArray, "rows contexts"]
    mask: Bool[AnyArray, "rows options"] | None
    action: Float[AnyArray, "rows action"]  # the teacher's, raw

    def sample(self, row_count: int, rng: np.random.Generator) -> "LabeledSteps":
        indices = rng.integers(len(self.action), size=row_count)
        return jax.tree.map(lambda field: field[indices], self)


def query_teacher(teacher: Callable[..., object], spec: PolicySpec, steps: Transition) -> LabeledSteps:
    """Label each row of `steps`, which holds NumPy arrays, with the action that `teacher` returns for it."""
    obs_space = (spec.training_obs or spec.obs).space
    parameters = _get_parameter_names(teacher)
    results = []
    for row in range(len(steps.obs)):
        keywords: dict[str, object] = {}
        if steps.mask is not None:
            keywords = {name: steps.mask[row].copy() for name in _MASK_PARAMETERS if name in parameters}
        if "context" in parameters:
            keywords["context"] = dict(zip(spec.context_names, steps.context[row].tolist(), strict=True))
        obs = spaces.unflatten(obs_space, np.array(steps.obs[row]))
        try:
            result = teacher(obs, **keywords)
        except Exception as error:
            raise InputError(f"teacher(observation) raised {type(error).__name__}: {error}") from error
        results.append(_split_action(result, spec.actions))
    leaves = [np.stack(column) for column in zip(*results, strict=True)]
    action = _encode_actions(spec.actions, leaves, "The teacher's action")
    _check_actions_are_legal(spec.actions, action, steps.mask, "The teacher's action")
    obs = steps.obs if spec.critic_only_columns is None else spec.critic_only_columns.remove(steps.obs)
    stacked_obs = np.asarray(spec.frame_stack.stack(obs, steps.policy_state))
    return LabeledSteps(stacked_obs, steps.context, steps.mask, action)


def load_demonstrations(path: Path, spec: PolicySpec) -> LabeledSteps:
    """Read and validate a .npz file with the keys that docs/teacher.md lists."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return _DemonstrationReader(arrays).read_steps(spec)
    except InputError as error:
        raise InputError(f"teacher={path}: {error}") from error
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"teacher={path} is not a readable .npz file: {error}") from error


class _DemonstrationReader:
    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = arrays
        self._first_key = ""
        self._row_count = 0

    def read_steps(self, spec: PolicySpec) -> LabeledSteps:
        obs_tree: dict[str | int, Any] = {}
        for keys, leaf in self._read_leaves("observations", spec.obs).items():
            *parent_keys, last_key = ("observations", *keys)
            parent = obs_tree
            for key in parent_keys:
                parent = parent.setdefault(key, {})
            parent[last_key] = leaf
        obs = spec.obs.flatten_host_batch(obs_tree["observations"])
        action = _encode_actions(spec.actions, list(self._read_leaves("actions", spec.actions).values()), "actions")
        mask = None
        if spec.masked and "action_masks" in self._arrays:
            mask = self._read_array("action_masks", (sum(spec.actions.choices),)).astype(bool)
            _check_actions_are_legal(spec.actions, action, mask, "actions")
        context = np.zeros((len(obs), len(spec.contexts)), np.float32)
        for column, name in enumerate(spec.context_names):
            context[:, column] = self._read_array(f"contexts.{name}", ())
        if spec.history > 1:
            obs = _stack_history(spec, obs, action, self._read_array("episode_starts", ()).astype(bool))
        return LabeledSteps(obs, context, mask, action)

    def _read_leaves(self, prefix: str, layout: Layout) -> dict[KeyPath, np.ndarray]:
        leaves = iterate_leaf_spaces(layout.space)
        return {keys: self._read_array(_join_keys(prefix, keys), space.shape) for keys, space in leaves}

    def _read_array(self, key: str, row_shape: tuple[int, ...]) -> Num[np.ndarray, "rows ..."]:
        expected = f"expected numbers of shape {('steps', *row_shape)}".replace("'", "")
        if key not in self._arrays:
            raise InputError(f"the key {key!r} is missing; {expected}. The file has {list(self._arrays)}.")
        try:
            stored = self._arrays[key]
        except ValueError as error:  # an object array, which needs pickle
            raise InputError(f"{key!r} cannot be read ({error}); {expected}.") from error
        array = to_numeric_array(stored)
        if array is None or not array.ndim or not len(array) or not has_compatible_shape(array.shape[1:], row_shape):
            raise InputError(f"{key!r} has shape {np.shape(stored)} and dtype {np.asarray(stored).dtype}; {expected}.")
        if not self._first_key:
            self._first_key = key
            self._row_count = len(array)
        if len(array) != self._row_count:
            raise InputError(f"{key!r} has {len(array)} rows; expected {self._row_count}, as in {self._first_key!r}.")
        if not np.isfinite(array).all():
            raise InputError(f"{key!r} has a NaN or infinite value in row {np.argwhere(~np.isfinite(array))[0, 0]}.")
        return array.reshape(len(array), *row_shape)


def _stack_history(
    spec: PolicySpec,
    obs: Num[np.ndarray, "rows obs"],
    action: Float[np.ndarray, "rows action"],
    is_episode_start: Bool[np.ndarray, " rows"],
) -> Num[np.ndarray, "rows stacked"]:
    """Each pass gives every row the state after the previous row, which extends its history by one step."""
    continues = ~is_episode_start
    continues[0] = False
    state = spec.frame_stack.init_state((len(obs),))
    for _ in range(spec.history - 1):
        next_state = spec.frame_stack.advance_state(obs, state, action)
        state = reset_policy_state(jax.tree.map(lambda field: np.roll(field, 1, 0), next_state), continues)
    return spec.frame_stack.stack(obs, state)


def _get_parameter_names(function: Callable[..., object]) -> list[str]:
    """Return the names of the parameters after the first, which takes the observation."""
    try:
        return list(inspect.signature(function).parameters)[1:]
    except ValueError:  # a compiled function may have no signature
        return []


def _split_action(result: Any, actions: ActionLayout) -> list[Num[np.ndarray, " entries"]]:
    """Return a copy of each leaf of the action in a teacher's `result`, which may be (action, state)."""
    if isinstance(result, tuple) and len(result) == 2:
        has_recurrent_state = isinstance(result[1], tuple) and not isinstance(actions.space, spaces.Tuple)
        if result[1] is None or has_recurrent_state:
            result = result[0]
    leaves = []
    for keys, space in iterate_leaf_spaces(actions.space):
        name = _join_keys("The teacher's action", keys)
        value: ArrayTree = result
        try:
            for key in keys:
                value = value[key]
        except (LookupError, TypeError):
            raise InputError(f"{name} is missing from {format_value(result)}; expected {actions.space}.") from None
        array = to_numeric_array(value)
        if array is None or not has_compatible_shape(array.shape, space.shape) or not np.isfinite(array).all():
            raise InputError(
                f"{name} is {format_value(value)}; expected finite numbers of shape {space.shape}, for {space}."
            )
        leaves.append(array.flatten())
    return leaves


def _encode_actions(
    actions: ActionLayout, leaves: list[Num[np.ndarray, "rows ..."]], name: str
) -> Float[np.ndarray, "rows action"]:
    """Invert `ActionLayout.decode`, given one array for each leaf space. Continuous values are clipped to bounds."""
    discrete = []
    continuous = []
    for (keys, space), leaf in zip(iterate_leaf_spaces(actions.space), leaves, strict=True):
        values = leaf.reshape(len(leaf), math.prod(space.shape)).astype(np.float64)
        if isinstance(space, spaces.Box):
            low, high = (bound.ravel().astype(np.float64) for bound in (space.low, space.high))
            is_bounded = np.isfinite(low) & np.isfinite(high)
            half_low = np.where(is_bounded, low, -1) / 2
            half_high = np.where(is_bounded, high, 1) / 2
            half_range = np.where(half_high > half_low, half_high - half_low, 1)
            continuous.append((values.clip(low, high) - (half_low + half_high)) / half_range)
            continue
        indices = values - np.ravel(getattr(space, "start", 0))
        is_invalid = (indices < 0) | (indices >= get_option_counts(space)) | (indices != indices.round())
        if is_invalid.any():
            raise InputError(
                f"{_join_keys(name, keys)} has the value {values[is_invalid][0]:g}, which is outside {space}."
            )
        discrete.append(indices)
    return np.concatenate([*discrete, *continuous], -1, dtype=np.float32)


def _check_actions_are_legal(
    actions: ActionLayout,
    action: Float[np.ndarray, "rows action"],
    mask: Bool[AnyArray, "rows options"] | None,
    name: str,
) -> None:
    if mask is None or not actions.choices:
        return
    illegal_entries = np.argwhere(one_hot(action, actions.choices) & ~mask)
    if len(illegal_entries):
        row, option = illegal_entries[0]
        raise InputError(
            f"{name} selects option {option} in row {row}, where the action mask allows only the options "
            f"{format_value(np.flatnonzero(mask[row]).tolist())}."
        )


def _join_keys(prefix: str, keys: KeyPath) -> str:
    return ".".join([prefix, *map(str, keys)])
