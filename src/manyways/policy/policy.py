"""The policy: maps raw observations, contexts and latents to a distribution over actions."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Num

from manyways.core.action_layout import ActionLayout
from manyways.core.binned_means import scale_context
from manyways.core.env import Range
from manyways.core.errors import InputError
from manyways.core.latents import LatentSpace, latent_space_from_json, latent_space_to_json, split_half_axes
from manyways.core.observation_layout import ObsLayout
from manyways.core.transition import PolicyInputs, PolicyState, Transition, merge_leading_axes
from manyways.numerics.array_types import AnyArray
from manyways.numerics.running_stats import RunningMeanStd
from manyways.numerics.stored_keys import stored_keys
from manyways.policy.critic_only import CriticOnlyColumns
from manyways.policy.distribution import Distribution, get_noise_size
from manyways.policy.frame_stack import MAX_HISTORY, FrameStack
from manyways.policy.layers import Rng
from manyways.policy.network import Network, NetworkSettings
from manyways.policy.normalization import Normalization
from manyways.policy.recurrence import RecurrentCell, join_state, split_state

_INITIAL_LOG_STD = -0.5
# A squashed policy's log std is a sigmoid between two limits, whose input has a learned bias.
_MIN_LOG_STD = -5.0
_MAX_LOG_STD = 1.0
_INITIAL_LOG_STD_BIAS = 1.0
_MAX_ABS_MEAN = 1.25  # of an unsquashed Gaussian over actions in [-1, 1]


@dataclass(frozen=True)
class PolicySpec:
    """The static description of a policy: everything except its weights and normalizer statistics."""

    obs: ObsLayout  # what the actor observes
    actions: ActionLayout
    latents: LatentSpace
    network: NetworkSettings
    contexts: tuple[tuple[str, Range], ...] = ()
    masked: bool = False
    squash: bool = False  # SAC's tanh Gaussian, with a state-dependent std
    history: int = 1
    training_obs: ObsLayout | None = None  # `obs` and the critic-only keys, if there are any
    critic_contexts: tuple[tuple[str, Range], ...] = ()  # the contexts that only the critics observe

    def with_critic_inputs(self, keys: Collection[str], contexts: Mapping[str, Range]) -> "PolicySpec":
        """Move the observation's `keys` from the actor to the critics, and give the critics `contexts` too."""
        spec = replace(self, critic_contexts=tuple(contexts.items()))
        return replace(spec, obs=self.obs.remove_critic_only_keys(keys), training_obs=self.obs) if keys else spec

    @cached_property
    def critic_only_columns(self) -> CriticOnlyColumns | None:
        return None if self.training_obs is None else CriticOnlyColumns(self.training_obs, self.obs)

    @cached_property
    def frame_stack(self) -> FrameStack:
        return FrameStack(self.obs, self.actions, self.history)

    @property
    def stacked_obs(self) -> ObsLayout:
        """The layout of the observation with its history, which is what the networks read."""
        return self.frame_stack.stacked_layout

    @property
    def normalization(self) -> Normalization:
        return Normalization(self.stacked_obs, self.network)

    @property
    def recurrent_size(self) -> int:
        return self.network.width if self.network.recurrent else 0

    @property
    def memory_size(self) -> int:
        """The size of the policy state as one vector: the frame stack's memory, then the recurrent state."""
        return (self.frame_stack.memory_size if self.history > 1 else 0) + self.recurrent_size

    @property
    def context_names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.contexts)

    @property
    def context_ranges(self) -> tuple[Range, ...]:
        return tuple(context_range for _, context_range in self.contexts)

    def describe_incompatibility(self, obs: ObsLayout, actions: ActionLayout) -> str | None:
        """Describe the first difference that prevents the policy from acting with these layouts, if there is one."""
        difference = self.obs.describe_incompatibility(obs)
        if difference and self.training_obs is not None:
            difference = self.training_obs.describe_incompatibility(obs)
        if difference:
            return f"the observation{difference}"
        if difference := self.actions.describe_incompatibility(actions):
            return f"the action{difference}"
        return None

    def as_json(self) -> dict[str, Any]:
        return {
            "observation": json.loads(self.obs.text),
            "action": json.loads(self.actions.text),
            "latents": latent_space_to_json(self.latents),
            "network": self.network.model_dump(),
            "contexts": self.contexts,
            "masked": self.masked,
            "squash": self.squash,
            "history": self.history,
            "training_observation": self.training_obs and json.loads(self.training_obs.text),
            "critic_contexts": self.critic_contexts,
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "PolicySpec":
        if fields["history"] not in range(1, MAX_HISTORY + 1):
            raise ValueError(f"history must be an integer from 1 to {MAX_HISTORY}, got {fields['history']!r:.20}")
        training_obs = fields.get("training_observation")
        return cls(
            obs=ObsLayout.from_json(fields["observation"], "observation"),
            actions=ActionLayout.from_json(fields["action"], "action"),
            latents=latent_space_from_json(fields["latents"]),
            network=NetworkSettings.parse(fields["network"]),
            contexts=tuple((name, Range(*bounds)) for name, bounds in fields["contexts"]),
            masked=fields["masked"],
            squash=fields["squash"],
            history=fields["history"],
            training_obs=None if training_obs is None else ObsLayout.from_json(training_obs, "observation"),
            critic_contexts=tuple((name, Range(*bounds)) for name, bounds in fields.get("critic_contexts", ())),
        )

    def build_network(self, output_size: int, rng: Rng, *, critic: bool, extra_inputs: int = 0) -> Network:
        """Build the actor's network, or a critic of `Policy.compute_network_inputs` and `extra_inputs` more entries."""
        input_size = self.stacked_obs.size + len(self.contexts) + self.recurrent_size + extra_inputs
        images = self.stacked_obs.images
        if critic:
            input_size += len(self.critic_contexts)
        if critic and self.critic_only_columns is not None:
            layout = self.critic_only_columns.layout
            images += tuple((self.stacked_obs.size + start, shape) for start, shape in layout.images)
            input_size += layout.size
        return Network(self.network, input_size, self.latents.size, output_size, rng, critic=critic, images=images)


@stored_keys("network", "log_std", "log_std_shifts", "cell")
class Actor(eqx.Module):
    """The trainable parameters of a policy."""

    network: Network
    log_std: Float[AnyArray, " continuous"]
    log_std_shifts: Float[AnyArray, "half_axes continuous"] | None = None  # styles need different exploration noise
    # It does not read the latent, so a method can evaluate any latent at a stored state.
    cell: RecurrentCell | None = None


@stored_keys("actor", "normalizer", "critic_normalizer")
class Policy(eqx.Module):
    """A `BehaviorPolicy` that samples from the actor. Methods that take a batch accept any leading axes."""

    actor: Actor
    normalizer: RunningMeanStd
    spec: PolicySpec = eqx.field(static=True)
    critic_normalizer: RunningMeanStd | None = None  # of the critic-only keys

    @classmethod
    def initialize(cls, spec: PolicySpec, rng: Rng) -> "Policy":
        actions = spec.actions
        output_size = sum(actions.choices) + actions.continuous * (2 if spec.squash else 1)
        log_std = np.full(actions.continuous, _INITIAL_LOG_STD_BIAS if spec.squash else _INITIAL_LOG_STD, np.float32)
        has_shifts = spec.network.kind == "modulated" and actions.continuous and not spec.squash
        shifts = np.zeros((2 * spec.latents.size, actions.continuous), np.float32) if has_shifts else None
        network = spec.build_network(output_size, rng, critic=False)
        encoded_size = network.get_encoded_size(spec.stacked_obs.size)
        cell = RecurrentCell(encoded_size, spec.recurrent_size, rng) if spec.recurrent_size else None
        normalizer = RunningMeanStd.initialize(spec.stacked_obs.size)
        return cls(Actor(network, log_std, shifts, cell), normalizer, spec, _initialize_critic_normalizer(spec))

    def with_actor(self, actor: Actor) -> "Policy":
        return replace(self, actor=actor)

    def with_spec(self, spec: PolicySpec) -> "Policy":
        """Return the same actor under a `spec` whose bounds or critic-only inputs may differ."""
        if difference := self.spec.obs.describe_incompatibility(spec.obs):
            raise InputError(
                f"critic_only_keys must leave the trained actor its inputs, but its observation{difference}."
            )
        if spec.critic_only_columns == self.spec.critic_only_columns:
            return replace(self, spec=spec)
        return replace(self, spec=spec, critic_normalizer=_initialize_critic_normalizer(spec))

    @property
    def noise_size(self) -> int:
        return get_noise_size(self.spec.actions)

    def init_state(self, batch_shape: tuple[int, ...]) -> PolicyState:
        hidden = np.zeros((*batch_shape, self.spec.recurrent_size), np.float32) if self.spec.recurrent_size else None
        return join_state(self.spec.frame_stack.init_state(batch_shape), hidden)

    def advance_state(
        self, obs: Num[Array, "*batch obs"], policy_state: PolicyState, action: Float[Array, "*batch action"]
    ) -> PolicyState:
        """Return the state after `action` was executed at `obs`. The action need not be this policy's sample."""
        frames, hidden = split_state(policy_state)
        if hidden is not None:
            _, hidden = self._compute_features(self._stack_observations(obs, policy_state), hidden)
        if frames is not None:
            frames = self.spec.frame_stack.advance_state(self._remove_critic_only_columns(obs), frames, action)
        return join_state(frames, hidden)

    def act(
        self, inputs: PolicyInputs, policy_state: PolicyState, noise: Float[Array, "batch noise"]
    ) -> tuple[Float[Array, "batch action"], Float[Array, " batch"], PolicyState]:
        action, log_prob = self.compute_step_distribution(inputs, policy_state).sample(noise)
        return action, log_prob, self.advance_state(inputs.obs, policy_state, action)

    def advance_batch(self, batch: Transition) -> Transition:
        """Return `batch` with `obs` and `policy_state` moved forward by one step."""
        next_state = self.advance_state(batch.obs, batch.policy_state, batch.action)
        return batch._replace(obs=batch.next_obs, policy_state=next_state)

    def stack_batch(self, batch: Transition) -> Transition:
        """Return an equivalent batch whose `obs` and `next_obs` include the history, so that its state does not."""
        frames, hidden = split_state(batch.policy_state)
        if frames is None:
            return batch

        def append_history(batch: Transition) -> Num[Array, "*batch stacked"]:
            stacked_obs = self._stack_observations(batch.obs, batch.policy_state)
            if self.spec.training_obs is None:
                return stacked_obs
            return jnp.concatenate([batch.obs, stacked_obs[..., self.spec.obs.size :]], -1)

        next_obs = append_history(self.advance_batch(batch))
        return batch._replace(obs=append_history(batch), next_obs=next_obs, policy_state=join_state(None, hidden))

    def update_normalizer(self, batch: Transition) -> "Policy":
        """`batch` has one leading axis."""
        stacked_obs = self._stack_observations(batch.obs, batch.policy_state)
        policy = replace(self, normalizer=self.spec.normalization.update(self.normalizer, stacked_obs, batch.valid))
        columns = self.spec.critic_only_columns
        if columns is None or self.critic_normalizer is None:
            return policy
        normalization = Normalization(columns.layout, self.spec.network)
        statistics = normalization.update(self.critic_normalizer, columns.select(batch.obs), batch.valid)
        return replace(policy, critic_normalizer=statistics)

    def normalize_observations(self, batch: Transition) -> Float[Array, "*batch stacked"]:
        """Return what the actor observes, with its history."""
        return self.spec.normalization.apply(self.normalizer, self._stack_observations(batch.obs, batch.policy_state))

    def compute_network_inputs(self, batch: Transition) -> Float[Array, "*batch inputs"]:
        """Return a critic's input: the actor's observation, context and recurrent state, and the critic-only inputs."""
        spec = self.spec
        parts: list[AnyArray] = [self.normalize_observations(batch)]
        if spec.critic_only_columns is not None and self.critic_normalizer is not None:
            normalization = Normalization(spec.critic_only_columns.layout, spec.network)
            parts.append(normalization.apply(self.critic_normalizer, spec.critic_only_columns.select(batch.obs)))
        parts.append(scale_context(batch.context, spec.context_ranges))
        if spec.critic_contexts:
            assert batch.critic_context is not None
            parts.append(scale_context(batch.critic_context, tuple(bounds for _, bounds in spec.critic_contexts)))
        if spec.recurrent_size:
            parts.append(batch.policy_state.hidden)
        return jnp.concatenate(parts, -1)

    def compute_distribution(self, batch: Transition, latent: Float[Array, "*#batch latent"]) -> Distribution:
        """Return the action distribution at the states of `batch`, for a `latent` that broadcasts against it."""
        inputs = PolicyInputs(batch.obs, latent, batch.context, batch.mask)
        return self.compute_step_distribution(inputs, batch.policy_state)

    def compute_step_distribution(self, inputs: PolicyInputs, policy_state: PolicyState) -> Distribution:
        """Return the action distribution during a rollout."""
        _, hidden = split_state(policy_state)
        features, _ = self._compute_features(self._stack_observations(inputs.obs, policy_state), hidden)
        return self._build_distribution(features, inputs.latent, inputs.context, inputs.mask)

    def compute_sequence_distribution(self, sequences: Transition) -> Distribution:
        """Return the distribution at `sequences.flatten()`, for steps with the leading axes [time, sequences].

        The recurrent state is computed again along each sequence, so that gradients flow through time.
        """
        batch = sequences.flatten()
        if self.actor.cell is None:
            return self.compute_distribution(batch, batch.latent)
        encoded = self.actor.network.encode_images(self.normalize_observations(batch))
        hidden = self.actor.cell.unroll(
            encoded.reshape(*sequences.valid.shape, -1),
            sequences.policy_state.hidden,
            sequences.valid,
            sequences.episode_step == 0,
        )
        features = jnp.concatenate([encoded, merge_leading_axes(hidden)], -1)
        return self._build_distribution(features, batch.latent, batch.context, batch.mask)

    def compute_stacked_distribution(
        self,
        stacked_obs: Num[Array, "*batch stacked"],
        latent: Float[Array, "*#batch latent"],
        context: Float[Array, "*batch contexts"],
        mask: Bool[Array, "*batch options"] | None,
    ) -> Distribution:
        """Return a feed-forward policy's distribution, for an observation that already includes its history."""
        return self._build_distribution(self._compute_features(stacked_obs, None)[0], latent, context, mask)

    def compute_memory_step(
        self,
        obs: Num[Array, "*batch obs"],
        memory: Float[Array, "*batch memory"] | None,
        latent: Float[Array, "*#batch latent"],
        context: Float[Array, "*batch contexts"],
        mask: Bool[Array, "*batch options"] | None,
    ) -> tuple[Distribution, Callable[[Float[Array, "*batch action"]], Float[Array, "*batch memory"]]]:
        """Return the action distribution, and a function from the raw action that is executed to the next memory.

        `memory` is the policy state as one vector of `spec.memory_size` values, which are 0 at an episode start.
        """
        spec = self.spec
        frame_memory = hidden = None
        if memory is not None and spec.memory_size:
            frame_memory, hidden = jnp.split(memory, [spec.memory_size - spec.recurrent_size], -1)
        stacked_obs = spec.frame_stack.stack_memory(obs, frame_memory)
        features, next_hidden = self._compute_features(stacked_obs, hidden)

        def update_memory(action: Float[Array, "*batch action"]) -> Float[Array, "*batch memory"]:
            parts = [spec.frame_stack.update_memory(stacked_obs, action)] if spec.history > 1 else []
            if next_hidden is not None:
                parts.append(next_hidden)
            return jnp.concatenate(parts, -1) if parts else action[..., :0]

        return self._build_distribution(features, latent, context, mask), update_memory

    def _compute_features(
        self, stacked_obs: Num[Array, "*batch stacked"], hidden: Float[AnyArray, "*batch width"] | None
    ) -> tuple[Float[Array, "*batch features"], Float[Array, "*batch width"] | None]:
        """Return the actor's inputs that depend on observations, and the next recurrent state, which is among them."""
        encoded = self.actor.network.encode_images(self.spec.normalization.apply(self.normalizer, stacked_obs))
        if self.actor.cell is None:
            return encoded, None
        if hidden is None:
            raise ValueError("A policy with network.recurrent=true requires its state, got None.")
        next_hidden = self.actor.cell.step(encoded, hidden)
        return jnp.concatenate([encoded, next_hidden], -1), next_hidden

    def _build_distribution(
        self,
        features: Float[Array, "*batch features"],
        latent: Float[Array, "*#batch latent"],
        context: Float[Array, "*batch contexts"],
        mask: Bool[Array, "*batch options"] | None,
    ) -> Distribution:
        actions = self.spec.actions
        inputs = jnp.concatenate([features, scale_context(context, self.spec.context_ranges)], -1)
        outputs = self.actor.network.apply_layers(inputs, latent)
        option_count = sum(actions.choices)
        logits, mean, std_logits = jnp.split(outputs, [option_count, option_count + actions.continuous], -1)
        log_std = jnp.broadcast_to(self.actor.log_std, mean.shape)
        if self.actor.log_std_shifts is not None:
            log_std += jnp.broadcast_to(split_half_axes(latent) @ self.actor.log_std_shifts, mean.shape)
        if self.spec.squash:
            log_std = _MIN_LOG_STD + (_MAX_LOG_STD - _MIN_LOG_STD) / (1 + jnp.exp(-std_logits - log_std))
        elif actions.bounded:
            # Means outside the bounds all clip to one action, yet would count as diverse and receive no gradient.
            mean = _MAX_ABS_MEAN * jnp.tanh(mean / _MAX_ABS_MEAN)
        mask = None if mask is None else jnp.broadcast_to(mask, logits.shape)
        return Distribution.build(actions, logits, mask, mean, log_std, self.spec.squash)

    def _stack_observations(
        self, obs: Num[Array, "*batch obs"], policy_state: PolicyState
    ) -> Num[Array, "*batch stacked"]:
        frames, _ = split_state(policy_state)
        return self.spec.frame_stack.stack(self._remove_critic_only_columns(obs), frames)

    def _remove_critic_only_columns(self, obs: Num[Array, "*batch obs"]) -> Num[Array, "*batch actor_obs"]:
        columns = self.spec.critic_only_columns
        return obs if columns is None else columns.remove(obs)


def _initialize_critic_normalizer(spec: PolicySpec) -> RunningMeanStd | None:
    columns = spec.critic_only_columns
    return None if columns is None else RunningMeanStd.initialize(columns.layout.size)
