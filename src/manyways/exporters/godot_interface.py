"""The inputs and outputs that the Sync node of the Godot RL Agents plugin expects."""

import math
from collections import OrderedDict
from collections.abc import Container, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array

from manyways.core.action_layout import ActionLayout
from manyways.core.errors import InputError
from manyways.core.observation_layout import MASK_KEY
from manyways.core.space_layout import get_option_counts
from manyways.exporters.export_function import ExportRequest, compute_export_step, sample_export_inputs
from manyways.exporters.interface import NOISE, SKILL, ExportInterface
from manyways.policy.inference import describe_memory
from manyways.policy.policy import PolicySpec

_RESERVED_KEYS = ("latent", "context", "state_ins", "state_outs", "output")
_MASK_THRESHOLD = 0.5
# Some versions of the plugin start their argmax at 0, so the largest logit is shifted to a positive value.
_MAX_LOGIT = 1.0
_MIN_LOGIT = -100.0  # its probability is negligible, and a lower one would widen the tolerance of the verification


def build_godot_interface(request: ExportRequest) -> ExportInterface:
    """The plugin feeds each key of the agent's observation to the input of that name."""
    spec = request.family.policy.spec
    key_sizes = _get_observation_key_sizes(spec)
    skill_keys = (SKILL, NOISE) if request.uses_skill else ()
    _check_supported(spec, key_sizes, (*_RESERVED_KEYS, *skill_keys))
    samples = sample_export_inputs(request)
    blocks = np.split(samples["obs"], np.cumsum(list(key_sizes.values()))[:-1], -1)
    inputs = {key: np.ascontiguousarray(block) for key, block in zip(key_sizes, blocks, strict=True)}
    inputs |= {name: samples[name] for name in ("latent", "context", *skill_keys) if name in samples}
    if spec.masked:
        inputs[MASK_KEY] = samples["mask"].astype(np.float32)
    inputs["state_ins"] = np.ones(len(samples["obs"]), np.float32)
    return ExportInterface(
        function=partial(_compute_outputs, request),
        inputs=inputs,
        generates_noise=request.uses_skill,
        metadata={"godot": {"action_space": _describe_action_keys(spec.actions)}},
    )


def _get_observation_key_sizes(spec: PolicySpec) -> dict[str, int]:
    if isinstance(spec.obs.space, spaces.Dict):
        return {key: spaces.flatdim(child) for key, child in spec.obs.space.items()}
    return {"obs": spec.obs.size}


def _check_supported(spec: PolicySpec, key_sizes: Mapping[str, int], reserved_keys: Container[str]) -> None:
    alternative = "Use format='csharp', which a Godot .NET project can compile."
    if spec.memory_size:
        raise InputError(
            "format='godot' requires history=1 and network.recurrent=false, because the plugin does not feed the "
            f"policy state back; this family has {describe_memory(spec)}. {alternative}"
        )
    if not spec.actions.bounded:
        raise InputError(
            f"format='godot' requires bounded actions, because the plugin clamps them to [-1, 1]; got "
            f"{spec.actions.space}. {alternative}"
        )
    for key in key_sizes:
        if not key or key in reserved_keys:
            raise InputError(f"format='godot' cannot name an input after the observation key {key!r}. {alternative}")


def _describe_action_keys(layout: ActionLayout) -> list[dict[str, Any]]:
    """Return the entries of the agent's `get_action_space()`, in order. Each discrete choice is one entry."""
    entries: list[dict[str, Any]] = []
    for path, space in layout.parts:
        key = path or "action"
        if isinstance(space, spaces.Box):
            bounds = {"low": space.low.ravel().tolist(), "high": space.high.ravel().tolist()}
            entries.append({"key": key, "action_type": "continuous", "size": math.prod(space.shape), **bounds})
        for index, option_count in enumerate(get_option_counts(space)):
            choice_key = key if isinstance(space, spaces.Discrete) else f"{key}[{index}]"
            entries.append({"key": choice_key, "action_type": "discrete", "size": option_count})
    return entries


def _compute_outputs(request: ExportRequest, inputs: Mapping[str, Array]) -> dict[str, Array]:
    spec = request.family.policy.spec
    choice_count = len(spec.actions.choices)
    policy_inputs = {name: inputs[name] for name in ("latent", "context", SKILL) if name in inputs}
    policy_inputs["obs"] = jnp.concatenate([inputs[key] for key in _get_observation_key_sizes(spec)], -1)
    if spec.masked:
        policy_inputs["mask"] = inputs[MASK_KEY] > _MASK_THRESHOLD
    distribution = compute_export_step(request, policy_inputs).sampled_distribution
    padded_option_count = distribution.logits.shape[-1]
    if request.uses_skill:
        # The plugin takes the greedy action, so the model samples one and outputs a distribution that has only it.
        raw_action, _ = distribution.sample(inputs[NOISE])
        options = np.arange(padded_option_count, dtype=np.float32)[None, None]
        logits = jnp.where(raw_action[:, :choice_count, None] == options, _MAX_LOGIT, _MIN_LOGIT)
    else:
        raw_action = distribution.mode()
        logits = distribution.logits - distribution.logits.max(-1, keepdims=True) + _MAX_LOGIT
        logits = jnp.maximum(logits, _MIN_LOGIT)
    flat_logits = logits.reshape(logits.shape[0], choice_count * padded_option_count)
    means = raw_action[:, choice_count:].clip(-1, 1)

    blocks = []
    logit_start = 0
    mean_start = 0
    for entry in _describe_action_keys(spec.actions):
        if entry["action_type"] == "discrete":
            blocks.append(flat_logits[:, logit_start : logit_start + entry["size"]])
            logit_start += padded_option_count
            continue
        blocks.append(means[:, mean_start : mean_start + entry["size"]])
        mean_start += entry["size"]
        if spec.actions.choices:
            blocks.append(jnp.zeros_like(blocks[-1]))  # with mixed actions, the plugin skips a log std for each mean
    return OrderedDict(output=jnp.concatenate(blocks, -1), state_outs=inputs["state_ins"])
