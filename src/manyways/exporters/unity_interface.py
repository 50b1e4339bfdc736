"""The inputs and outputs that the Behavior Parameters component of Unity ML-Agents expects."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float

from manyways.core.action_layout import ActionLayout
from manyways.core.space_layout import is_image_space
from manyways.exporters.export_function import (
    ExportRequest,
    compute_export_step,
    list_action_leaves,
    sample_export_inputs,
    sample_masks,
)
from manyways.exporters.interface import NOISE, SKILL, ExportInterface
from manyways.policy.layers import is_channels_first
from manyways.policy.policy import PolicySpec

_OPSET = 15  # the highest that every version of Sentis imports
_MODEL_API_VERSION = 3
_MAX_PIXEL = np.float32(255)  # a camera sensor's pixels are in [0, 1]
_MASK_THRESHOLD = 0.5


def build_unity_interface(request: ExportRequest) -> ExportInterface:
    """Each image is one sensor. A last, vector sensor holds the rest of the observation, context, latent and skill."""
    spec = request.family.policy.spec
    samples = sample_export_inputs(request)
    sensors = []
    for start, shape in spec.obs.images:
        image = samples["obs"][:, start : start + math.prod(shape)].reshape(-1, *shape) / _MAX_PIXEL
        sensors.append(image if is_channels_first(shape) else image.transpose(0, 3, 1, 2))
    blocks = {"obs": samples["obs"][:, ~spec.obs.is_pixel]}
    blocks |= {name: samples[name] for name in ("context", "latent", SKILL) if name in samples}
    block_sizes = {name: block.shape[1] for name, block in blocks.items() if block.size}
    if block_sizes:
        sensors.append(np.hstack(list(blocks.values())))

    inputs = {f"obs_{index}": np.ascontiguousarray(sensor) for index, sensor in enumerate(sensors)}
    if spec.actions.choices:
        # Unity requires this input with discrete actions, also from a policy that was trained without masks.
        inputs["action_masks"] = sample_masks(spec.actions, np.random.default_rng(0)).astype(np.float32)
    if spec.memory_size:
        inputs["recurrent_in"] = samples["memory"][:, None]
    inputs[NOISE] = samples[NOISE]
    behavior_parameters = {
        "vector_observation": [{"content": name, "size": size} for name, size in block_sizes.items()],
        "continuous_actions": spec.actions.continuous,
        "discrete_branches": spec.actions.choices,
    }
    return ExportInterface(
        function=partial(_compute_outputs, request, block_sizes),
        inputs=inputs,
        opset=_OPSET,
        generates_noise=True,
        constants=_build_constants(spec),
        metadata={"unity": behavior_parameters},
    )


def _build_constants(spec: PolicySpec) -> dict[str, np.ndarray]:
    constants: dict[str, object] = {
        "version_number": [_MODEL_API_VERSION],
        "memory_size": [spec.memory_size],
    }
    if spec.actions.continuous:
        constants["continuous_action_output_shape"] = [spec.actions.continuous]
    if spec.actions.choices:
        constants["discrete_action_output_shape"] = [spec.actions.choices]
    return {name: np.array(value, np.float32) for name, value in constants.items()}


def _compute_outputs(
    request: ExportRequest, block_sizes: Mapping[str, int], inputs: Mapping[str, Array]
) -> dict[str, Array]:
    spec = request.family.policy.spec
    step = compute_export_step(request, _convert_inputs(spec, block_sizes, inputs))
    sampled_action, _ = step.sampled_distribution.sample(inputs[NOISE])
    outputs: dict[str, Array] = OrderedDict()
    for prefix, raw_action in (("", sampled_action), ("deterministic_", step.distribution.mode())):
        if spec.actions.continuous:
            outputs[f"{prefix}continuous_actions"] = _decode_continuous(spec.actions, raw_action)
        if spec.actions.choices:
            # Unity casts this tensor to Tensor<int>, so a float output would raise there.
            outputs[f"{prefix}discrete_actions"] = raw_action[:, : len(spec.actions.choices)].astype(jnp.int32)
    if spec.memory_size:
        outputs["recurrent_out"] = jnp.expand_dims(step.update_memory(sampled_action), 1)
    return outputs


def _convert_inputs(spec: PolicySpec, block_sizes: Mapping[str, int], inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Convert Unity's tensors to the inputs of `compute_export_step`."""
    converted: dict[str, Array] = {}
    if block_sizes:
        blocks = jnp.split(inputs[f"obs_{len(spec.obs.images)}"], np.cumsum(list(block_sizes.values()))[:-1], -1)
        converted |= zip(block_sizes, blocks, strict=True)
    parts = []
    image_index = 0
    vector_start = 0
    for _, space in spec.obs.parts:
        size = spaces.flatdim(space)
        if is_image_space(space):
            image = inputs[f"obs_{image_index}"] * _MAX_PIXEL
            parts.append((image if is_channels_first(space.shape) else image.transpose(0, 2, 3, 1)).reshape(-1, size))
            image_index += 1
        else:
            parts.append(converted["obs"][:, vector_start : vector_start + size])
            vector_start += size
    converted["obs"] = jnp.concatenate(parts, -1)
    if spec.actions.choices:
        converted["mask"] = inputs["action_masks"] > _MASK_THRESHOLD
    if spec.memory_size:
        converted["memory"] = inputs["recurrent_in"].squeeze(1)
    return converted


def _decode_continuous(
    layout: ActionLayout, raw_action: Float[Array, "batch action"]
) -> Float[Array, "batch continuous"]:
    """Return the values of every Box of the action space, in the environment's units."""
    leaves = zip(layout.parts, list_action_leaves(layout.decode(raw_action)), strict=True)
    boxes = [leaf.reshape(raw_action.shape[0], -1) for (_, space), leaf in leaves if isinstance(space, spaces.Box)]
    return jnp.concatenate([box.astype(jnp.float32) for box in boxes], -1)
