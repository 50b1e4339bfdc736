"""Inference on a batch of raw observations, for games with many agents."""

from collections.abc import Callable, Mapping, Sized
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Num
from numpy.typing import ArrayLike

from manyways.core.action_layout import ActionLayout
from manyways.core.env import ArrayTree
from manyways.core.errors import InputError
from manyways.core.observation_layout import ObsLayout
from manyways.core.observation_validation import to_numeric_array
from manyways.policy.inference import CompiledActionFunction, describe_memory, get_action_mask, get_context_values
from manyways.policy.policy import PolicySpec
from manyways.policy.skill import SkillCalibration, find_handicap

# A batch is padded to a power of two of at least this size, so that few shapes are compiled.
_MIN_PADDED_SIZE = 16


def compute_batch_actions(
    action_function: CompiledActionFunction,
    observations: ArrayTree,
    latents: Float[np.ndarray, "*batch latent"],
    context: Mapping[str, ArrayLike] | None,
    mask: ArrayTree | None,
    memory: Float[np.ndarray, "batch memory"] | None,
    calibration: SkillCalibration | None,
    skill: ArrayLike,
    deterministic: bool,
    rng: np.random.Generator,
) -> ArrayTree:
    """Return an element of the action space whose arrays have a leading batch axis.

    `observations` has that form too, or is a list of observations. `latents`, each value of `context`, `mask` and
    `skill` are given once for all observations, or once for each. `memory` is updated in place.
    """
    spec = action_function.spec
    flat_obs = _flatten_observations(spec.obs, observations)
    batch_size = len(flat_obs)
    memory = _validate_memory(spec, memory, batch_size)
    if not batch_size:
        return spec.actions.decode(np.zeros((0, spec.actions.size), np.float32))
    latents = _broadcast_to_batch(latents, (batch_size, spec.latents.size), "latents")
    blocks = [flat_obs, latents]
    for name, values in zip(spec.context_names, get_context_values(spec, context or {}), strict=True):
        blocks.append(_broadcast_to_batch(values, (batch_size,), f"context[{name!r}]")[:, None])
    blocks += [rng.random((batch_size, action_function.noise_size), np.float32), memory]

    padded_size = max(1 << (batch_size - 1).bit_length(), _MIN_PADDED_SIZE)
    inputs = np.zeros((padded_size, sum(block.shape[1] for block in blocks)), np.float32)
    np.concatenate(blocks, -1, out=inputs[:batch_size])
    if mask is None and spec.masked and isinstance(observations, list):
        mask = [get_action_mask(spec, obs, None) for obs in observations]
    mask = get_action_mask(spec, observations, mask)
    padded_mask = None
    if mask is not None:
        padded_mask = np.ones((padded_size, sum(spec.actions.choices)), bool)
        padded_mask[:batch_size] = _flatten_masks(spec.actions, mask, batch_size)
    handicaps = find_handicap(calibration, latents, skill)
    padded_handicaps = None if handicaps is None else np.pad(handicaps, (0, padded_size - batch_size))
    actions, next_memory = action_function(inputs, padded_mask, padded_handicaps, deterministic)
    memory[:] = next_memory[:batch_size]
    return spec.actions.decode(actions[:batch_size])


def stack_latents(
    latents: Any, get_latent: Callable[[Any], Float[np.ndarray, " latent"]]
) -> Float[np.ndarray, "*batch latent"]:
    """Convert one name, member or latent, or a sequence of them. `get_latent` converts and validates one."""
    if hasattr(latents, "__array__"):
        latents = np.asarray(latents)
        if latents.ndim == 2 and latents.dtype.kind in "fiu":
            if not np.isfinite(latents).all():
                raise InputError("latents must be finite, but they contain a NaN or an infinity.")
            return latents.astype(np.float32)
        latents = latents.tolist()
    if not isinstance(latents, list | tuple) or (latents and isinstance(latents[0], Real)):
        return get_latent(latents)
    if set(map(type, latents)) == {str}:
        # Validating each name once is much faster than validating every entry.
        row_indices = {name: index for index, name in enumerate(dict.fromkeys(latents))}
        return np.array([get_latent(name) for name in row_indices])[[row_indices[name] for name in latents]]
    return np.array([get_latent(entry) for entry in latents])


def _validate_memory(spec: PolicySpec, memory: object, batch_size: int) -> Float[np.ndarray, "batch memory"]:
    shape = (batch_size, spec.memory_size)
    if memory is None and not spec.memory_size:
        return np.zeros(shape, np.float32)
    if memory is None:
        raise InputError(
            f"This family has {describe_memory(spec)}, so act_batch requires `memory`. Create it once with "
            f"family.init_memory({batch_size}), and zero an agent's row when its episode starts."
        )
    if not isinstance(memory, np.ndarray):
        raise InputError(f"memory must be a NumPy array from family.init_memory; got {type(memory).__name__}.")
    if memory.shape != shape or memory.dtype != np.float32 or not memory.flags.writeable:
        raise InputError(
            f"memory must be a writable float32 array of shape {shape}; got {memory.dtype} of shape {memory.shape}."
        )
    if not np.isfinite(memory).all():
        raise InputError("memory must be finite, but it contains a NaN or an infinity.")
    return memory


def _flatten_observations(layout: ObsLayout, observations: ArrayTree) -> Num[np.ndarray, "batch obs"]:
    flatten = layout.flatten_sequence if isinstance(observations, list) else layout.flatten_host_batch
    try:
        return flatten(observations)
    except (ValueError, TypeError) as error:
        raise InputError(f"observations must be a list, or have a leading batch axis: {error}") from error


def _broadcast_to_batch(values: ArrayLike, shape: tuple[int, ...], argument: str) -> Float[np.ndarray, "batch ..."]:
    try:
        array = np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{argument} must hold numbers: {error}") from error
    if array.shape not in (shape, shape[1:]):
        raise InputError(
            f"{argument} must have the shape {shape[1:]} for all observations or {shape} for each; got {array.shape}."
        )
    return np.broadcast_to(array, shape)


def _flatten_masks(layout: ActionLayout, mask: ArrayTree, batch_size: int) -> Bool[np.ndarray, "*batch options"]:
    """A list or an array of masks has one for each observation. Any other form is one mask for all of them."""
    if isinstance(mask, Mapping | tuple):
        return layout.flatten_mask(mask)
    flags = to_numeric_array(mask)
    if flags is not None and flags.ndim < 2:
        return layout.flatten_mask(flags)
    if not isinstance(mask, Sized) or len(mask) != batch_size:
        raise InputError(f"mask must be one mask, or one for each of {batch_size} observations; got {mask!r:.80}.")
    if flags is not None and flags.shape == (batch_size, sum(layout.choices)):
        is_legal = flags.astype(bool)
        offsets = np.cumsum((0, *layout.choices[:-1]))
        if (is_legal == flags).all() and np.logical_or.reduceat(is_legal, offsets, axis=1).all():
            return is_legal
    return np.array([_flatten_one_mask(layout, mask, index) for index in range(batch_size)])


def _flatten_one_mask(layout: ActionLayout, masks: ArrayTree, index: int) -> Bool[np.ndarray, " options"]:
    try:
        return layout.flatten_mask(masks[index])
    except InputError as error:
        raise InputError(f"Observation {index}: {error}") from error
