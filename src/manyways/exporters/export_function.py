"""The function that an export computes, and sample inputs for tracing and verifying it."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Bool, Float

from manyways.core.action_layout import ActionLayout
from manyways.core.env import ArrayTree
from manyways.exporters.interface import NOISE, SKILL, ExportInterface
from manyways.policy.distribution import Distribution
from manyways.policy.family import Family
from manyways.policy.skill import FULL_SKILL, require_calibration

_SAMPLE_COUNT = 1000
_EPISODE_START_INTERVAL = 4  # one sample input in this many has the initial memory
_ILLEGAL_PROBABILITY = 0.5


@dataclass(frozen=True, eq=False)
class ExportRequest:
    """A family, and the values that its export embeds as constants. A value of None is an input instead."""

    family: Family
    fixed_latent: Float[np.ndarray, " latent"] | None
    fixed_skill: float | None

    @property
    def uses_skill(self) -> bool:
        return self.fixed_skill != FULL_SKILL


class ExportStep(NamedTuple):
    distribution: Distribution  # at full skill
    sampled_distribution: Distribution  # at the skill of the export
    update_memory: Callable[[Float[Array, "batch action"]], Float[Array, "batch memory"]]


def build_default_interface(request: ExportRequest) -> ExportInterface:
    """Return the interface of the formats onnx, c and csharp."""
    return ExportInterface(partial(_compute_outputs, request), sample_export_inputs(request))


def compute_export_step(request: ExportRequest, inputs: Mapping[str, Array]) -> ExportStep:
    """Apply the policy to inputs that are named as in `sample_export_inputs`."""
    latent = inputs["latent"] if request.fixed_latent is None else cast(Array, request.fixed_latent[None])
    obs = inputs["obs"]
    distribution, update_memory = request.family.policy.compute_memory_step(
        obs, inputs.get("memory"), latent, inputs.get("context", obs[:, :0]), inputs.get("mask")
    )
    if not request.uses_skill:
        return ExportStep(distribution, distribution, update_memory)
    calibration = require_calibration(request.family.skill_calibration, request.fixed_skill)
    skill = inputs[SKILL].squeeze(1) if request.fixed_skill is None else jnp.full(1, request.fixed_skill)
    handicap = calibration.compute_handicap(jnp.asarray(latent), skill)
    return ExportStep(distribution, distribution.with_handicap(handicap), update_memory)


def _compute_outputs(request: ExportRequest, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Return the sampled and the greedy action in the environment's units, and the memory after each."""
    spec = request.family.policy.spec
    step = compute_export_step(request, inputs)
    sampled_action, _ = step.sampled_distribution.sample(inputs[NOISE])
    greedy_action = step.distribution.mode()

    outputs: dict[str, Array] = OrderedDict()  # JAX would sort the keys of a plain dict
    outputs["action"] = _decode_to_array(spec.actions, sampled_action)
    outputs["greedy_action"] = _decode_to_array(spec.actions, greedy_action)
    if spec.memory_size:
        outputs["next_memory"] = step.update_memory(sampled_action)
        outputs["greedy_next_memory"] = step.update_memory(greedy_action)
    return outputs


def _decode_to_array(layout: ActionLayout, raw_action: Float[Array, "batch action"]) -> Array:
    """Decode `raw_action`. The leaves of a Dict or Tuple action are concatenated as float32."""
    action = layout.decode(raw_action)
    if not isinstance(layout.space, spaces.Dict | spaces.Tuple):
        return action
    leaves = [leaf.reshape(raw_action.shape[0], -1).astype(jnp.float32) for leaf in list_action_leaves(action)]
    return jnp.concatenate(leaves, -1)


def list_action_leaves(action: ArrayTree) -> list[Array]:
    """Return the leaves in the space's order. `jax.tree.leaves` would sort dict keys."""
    if not isinstance(action, dict | tuple):
        return [action]
    children = action.values() if isinstance(action, dict) else action
    return [leaf for child in children for leaf in list_action_leaves(child)]


def sample_export_inputs(request: ExportRequest) -> dict[str, np.ndarray]:
    """Sample every input of the export, with about the distribution that it had in training."""
    family = request.family
    spec = family.policy.spec
    batch_size = _SAMPLE_COUNT
    normalizer = family.policy.normalizer
    rng = np.random.default_rng(0)
    stacked_obs = rng.normal(normalizer.mean, np.sqrt(normalizer.variance), (batch_size, spec.stacked_obs.size))
    inputs: dict[str, np.ndarray] = {"obs": stacked_obs[:, : spec.obs.size]}
    if request.fixed_latent is None:
        inputs["latent"] = family.sample(batch_size, 0)
    inputs[NOISE] = rng.random((batch_size, family.policy.noise_size))
    if spec.memory_size:
        blocks = [rng.uniform(-1, 1, (batch_size, spec.recurrent_size))]
        if spec.history > 1:
            previous_action = np.zeros((batch_size, spec.actions.size))
            blocks.insert(0, spec.frame_stack.update_memory(np.roll(stacked_obs, 1, 0), previous_action))
        has_started = np.arange(batch_size) % _EPISODE_START_INTERVAL > 0
        inputs["memory"] = np.hstack(blocks) * has_started[:, None]
    if spec.contexts:
        columns = [rng.uniform(bounds.low, bounds.high, batch_size) for bounds in spec.context_ranges]
        inputs["context"] = np.stack(columns, 1)
    if request.fixed_skill is None:
        inputs[SKILL] = rng.random((batch_size, 1))
    inputs = {name: values.astype(np.float32) for name, values in inputs.items()}
    if spec.masked:
        inputs["mask"] = sample_masks(spec.actions, rng)
    return inputs


def sample_masks(layout: ActionLayout, rng: np.random.Generator) -> Bool[np.ndarray, "batch options"]:
    """Sample masks in which each choice has at least one legal option."""
    blocks = [rng.random((_SAMPLE_COUNT, option_count)) for option_count in layout.choices]
    return np.hstack([block >= np.minimum(block.max(1, keepdims=True), _ILLEGAL_PROBABILITY) for block in blocks])
