"""Inference on one raw observation at a time, for deployment in a game or on a robot."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Num

from manyways.core.errors import InputError, make_unknown_name_error
from manyways.core.observation_layout import MASK_KEY
from manyways.numerics.devices import move_to_cpu
from manyways.policy.policy import Policy, PolicySpec
from manyways.policy.skill import SkillCalibration, find_handicap, validate_skill

ValueT = TypeVar("ValueT")

_MAX_CACHED_STRUCTURES = 16


@lru_cache(_MAX_CACHED_STRUCTURES)
def _jit_policy_step(unravel: Callable[[Float[Array, " weights"]], Policy]) -> Callable[..., Array]:
    """`unravel` compares by the policy's spec and shapes, so families that differ only in weights compile once."""

    @jax.jit
    def compute_sample_and_mode(
        weights: Float[Array, " weights"],
        inputs: Float[Array, "*batch inputs"],
        mask: Bool[Array, "*batch options"] | None,
        handicap: Float[Array, "*batch"] | None,
    ) -> Float[Array, "2 *batch action+memory"]:
        policy = unravel(weights)
        spec = policy.spec
        split_indices = np.cumsum([spec.obs.size, spec.latents.size, len(spec.contexts), policy.noise_size])
        obs, latent, context, noise, memory = jnp.split(inputs, split_indices, -1)
        distribution, update_memory = policy.compute_memory_step(obs, memory, latent, context, mask)
        if handicap is not None:
            distribution = distribution.with_handicap(handicap)
        actions = distribution.sample(noise)[0], distribution.mode()
        return jnp.stack([jnp.concatenate([action, update_memory(action)], -1) for action in actions])

    return compute_sample_and_mode


class CompiledActionFunction:
    """A policy jitted for inference. Each argument adds dispatch time, so weights and inputs are packed."""

    def __init__(self, policy: Policy) -> None:
        self.spec = policy.spec
        self.noise_size = policy.noise_size
        weights, unravel = ravel_pytree(policy)
        self._weights = move_to_cpu(weights)
        self._compute_sample_and_mode = _jit_policy_step(unravel)

    def __call__(
        self,
        inputs: Float[np.ndarray, "*batch inputs"],
        mask: Bool[np.ndarray, "*batch options"] | None,
        handicap: Float[np.ndarray, "*batch"] | None,
        deterministic: bool,
    ) -> tuple[Float[np.ndarray, "*batch action"], Float[np.ndarray, "*batch memory"]]:
        """Return a raw action and the next memory. `inputs` is [observation, latent, context, noise, memory]."""
        if not np.isfinite(inputs).all():
            raise InputError("obs and context must be finite, but one of them contains a NaN or an infinity.")
        if deterministic and handicap is not None:
            raise InputError("A skill under 1 requires deterministic=False, because its mistakes are sampled.")
        outputs = np.asarray(self._compute_sample_and_mode(self._weights, inputs, mask, handicap))[int(deterministic)]
        action_size = self.spec.actions.size
        return outputs[..., :action_size], outputs[..., action_size:]


class Agent:
    """One member during one episode, with the memory of a family that has one.

    `latent` and `skill` may be assigned between steps.
    """

    def __init__(
        self,
        action_function: CompiledActionFunction,
        latent: Float[np.ndarray, " latent"],
        rng: np.random.Generator,
        calibration: SkillCalibration | None,
        skill: float,
    ) -> None:
        validate_skill(calibration, skill)
        self.latent = latent
        self.skill = skill
        self._action_function = action_function
        self._spec = action_function.spec
        self._rng = rng
        self._calibration = calibration
        self.reset()

    def reset(self) -> None:
        """Clear the memory. Call this at the start of each episode."""
        self._memory = np.zeros(self._spec.memory_size, np.float32)

    def act(
        self, obs: Any, *, context: Mapping[str, float] | None = None, mask: Any = None, deterministic: bool = False
    ) -> Any:
        """Return an element of the action space, given an element of the observation space."""
        flat_obs = self._flatten_observation(obs)
        flat_mask = self._flatten_mask(obs, mask)
        noise = self._rng.random(self._action_function.noise_size, np.float32)
        context_values = get_context_values(self._spec, context or {})
        latent = np.asarray(self.latent, np.float32)
        inputs = np.concatenate([flat_obs, latent, context_values, noise, self._memory], dtype=np.float32)
        handicap = find_handicap(self._calibration, latent, self.skill)
        action, self._memory = self._action_function(inputs, flat_mask, handicap, deterministic)
        return self._spec.actions.decode(action)

    def _flatten_observation(self, obs: Any) -> Num[np.ndarray, " obs"]:
        try:
            return self._spec.obs.flatten(obs)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise InputError(f"The observation does not fit {self._spec.obs.space}: {error}") from error

    def _flatten_mask(self, obs: Any, mask: Any) -> Bool[np.ndarray, " options"] | None:
        mask = get_action_mask(self._spec, obs, mask)
        return None if mask is None else self._spec.actions.flatten_mask(mask)


def describe_memory(spec: PolicySpec) -> str:
    """Name the settings that give the policy a memory."""
    settings = {f"history={spec.history}": spec.history > 1, "network.recurrent=true": spec.network.recurrent}
    return " and ".join(setting for setting, is_set in settings.items() if is_set)


def get_action_mask(spec: PolicySpec, obs: Any, mask: Any) -> Any:
    """Return `mask`, or else the mask in `obs` if the policy was trained with masks."""
    if mask is not None or not spec.masked:
        return mask
    if not spec.obs.contains_mask:
        raise InputError("This family was trained with action masks. Pass mask=info['action_mask'].")
    return obs[MASK_KEY]


def get_context_values(spec: PolicySpec, context: Mapping[str, ValueT]) -> list[ValueT]:
    """Return the values of `context` in the order in which the policy reads them."""
    names = spec.context_names
    for name in context:
        if name not in names:
            raise make_unknown_name_error("context", name, names)
    if len(context) < len(names):
        expected = ", ".join(f"{name!r}: ..." for name in names)
        raise InputError(f"This family needs context={{{expected}}}, got {dict(context)!r:.200}.")
    return [context[name] for name in names]
