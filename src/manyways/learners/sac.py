"""Soft actor-critic, with twin critics that predict every value stream.

An iteration is a block of `updates` gradient steps, whose targets are computed in one large batch. The critics, the
actor and the rollout all start from the block's initial state, so they can run concurrently and a seed still repeats.
"""

import math
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from pydantic import Field

from manyways.core.action_layout import ActionLayout
from manyways.core.config_base import Count
from manyways.core.errors import InputError
from manyways.core.method import TASK, Lens, Method, Setup, TrainingStatistics
from manyways.core.task import Task
from manyways.core.transition import Transition, take_rows
from manyways.learners.base import (
    Learner,
    LearnerSettings,
    Seed,
    TrainingProgress,
    check_divisible_by_devices,
    compute_default_rollout_size,
)
from manyways.learners.metrics import Metrics, compute_rollout_metrics
from manyways.learners.replay_buffer import ReplayBuffer
from manyways.learners.stages import TRACING_SCHEDULER, Scheduler, Stage
from manyways.learners.twin_critics import TwinCritics, TwinNetworks, compute_policy_q_values, predict_q_values
from manyways.numerics.arrays import masked_mean
from manyways.numerics.optimizers import Adam
from manyways.numerics.running_stats import RunningMeanStd
from manyways.numerics.seeding import make_prng_key
from manyways.numerics.stored_keys import stored_keys
from manyways.policy.policy import Actor, Policy
from manyways.policy.random_policy import WarmupPolicy

_AUXILIARY_STREAM_WEIGHT = 0.25  # a method's streams share the critic's hidden layers with the task's stream
_ANNEALED_FRACTION = 0.3  # at the full learning rate, members lose and regain their gaits until the last step
_REWARD_STATISTICS_DECAY = 0.998
_ADVANTAGE_STATISTICS_DECAY = 0.99
_ADVANTAGE_SAMPLE_SIZE = 128
_OPTIMIZER = Adam()
_OBSERVE_KEY, _SAMPLE_KEY, _ACTOR_KEY = range(3)

Scalar = Float[Array, ""]
Values = Float[Array, "batch columns"]
Noise = Float[Array, "batch noise"]
_ActorParameters = tuple[Actor, Scalar]  # with log(temperature)
_ActorCarry = tuple[_ActorParameters, optax.OptState]
_CriticCarry = tuple[TwinNetworks, optax.OptState]


class SACSettings(LearnerSettings):
    envs: int = Field(32, ge=1, le=1_000_000)
    rollout: int = Field(4, ge=1, le=10_000)
    updates: int = Field(12, ge=1, le=10_000)
    batch: int = Field(256, ge=1, le=1_000_000)
    actor_every: int = Field(2, ge=1)
    n_step: int = Field(3, ge=1, le=100)
    sharing: float = Field(0.5, ge=0, le=1)
    replay: Count = Field(1_000_000, ge=1)
    warmup: Count = Field(5_000, ge=0)
    learning_rate: float = Field(1e-3, gt=0)
    anneal: bool = True
    gamma: float = Field(0.99, ge=0, lt=1)
    tau: float = Field(0.02, gt=0, le=1)
    temperature: float = Field(0.05, gt=0)
    target_entropy: float = -2 / 3


@stored_keys(
    "policy",
    "log_temperature",
    "actor_optimizer_state",
    "critics",
    "rewards",
    "advantages",
    "statistics",
    "method_state",
    "replay_buffer",
)
class SACState(NamedTuple):
    policy: Policy
    log_temperature: Scalar
    actor_optimizer_state: optax.OptState
    critics: TwinCritics
    rewards: RunningMeanStd  # critics predict in units of each stream's RMS reward, so its scale does not matter
    advantages: RunningMeanStd
    statistics: TrainingStatistics
    method_state: PyTree
    replay: ReplayBuffer | None  # None while it is detached


class SACBatch(NamedTuple):
    """One minibatch, or a block of them with a leading `updates` axis."""

    transitions: Transition
    q_target: Float[Array, "*updates batch columns"]
    stream_weights: Float[Array, "*updates batch columns"]


class SAC(Learner[SACSettings, SACState]):
    name = "sac"
    is_off_policy = True
    squashes_actions = True
    inherited_fields = MappingProxyType(
        {
            "log_temperature": "the temperature",
            "actor_optimizer_state": "the actor's optimizer state",
            "critics": "the critics",
            "rewards": "the reward statistics",
            "advantages": "the advantage statistics",
            "statistics": "the feature statistics",
            "method_state": "the method's state",
        }
    )

    def __init__(self, settings: SACSettings, method: Method, setup: Setup, from_trained_policy: bool = False) -> None:
        super().__init__(settings, method, setup, from_trained_policy)
        self.rollout_size = settings.rollout * setup.num_agent_slots
        # Sampling needs at least `n_step` rows in the replay buffer.
        self.warmup_iterations = max(
            math.ceil(settings.warmup / self.rollout_size), math.ceil(settings.n_step / settings.rollout)
        )
        self._sample_batches = Stage(self.sample_batches)
        self._train_actor = Stage(self.train_actor)
        self._train_critics = Stage(self.train_critics)
        self._update_statistics = Stage(self.update_statistics)
        self._add_to_replay = Stage(_add_to_replay, partial(jax.jit, donate_argnums=0))

    @classmethod
    def get_config_defaults(cls, task: Task) -> dict[str, Any]:
        return {
            "steps": 200_000,
            "network": {"kind": "concatenation", "width": 128, "actor_activation": "relu", "critic_norm": True},
            "sac": compute_default_rollout_size(task, num_slots=32, min_envs=1, num_steps=128),
        }

    @classmethod
    def supports_actions(cls, actions: ActionLayout) -> bool:
        return not actions.choices and actions.bounded

    @classmethod
    def check_compatibility(cls, settings: SACSettings, task: Task, num_devices: int) -> None:
        super().check_compatibility(settings, task, num_devices)
        check_divisible_by_devices("sac.batch", settings.batch, num_devices)
        if task.actions.choices:
            raise InputError(f"SAC needs continuous actions, and {task.name} has discrete ones. Set learner=ppo.")
        if not task.actions.bounded:
            raise InputError(
                f"SAC needs bounded actions, and {task.name} has {task.spec.action_space}. Give the action space "
                "bounds, or set learner=ppo."
            )

    def init(self, policy: Policy, rng: np.random.Generator, rollout_shapes: Transition) -> SACState:
        spec = policy.spec
        width = self.streams.width
        build_critic = partial(spec.build_network, width, rng, critic=True, extra_inputs=spec.actions.size)
        networks = (build_critic(), build_critic())
        log_temperature = np.log(np.float32(self.settings.temperature))
        capacity = max(self.settings.replay, (self.settings.n_step + 1) * self.rollout_size)
        return SACState(
            policy=policy,
            log_temperature=log_temperature,
            actor_optimizer_state=_OPTIMIZER.init((policy.actor, log_temperature)),
            critics=TwinCritics(networks, networks, _OPTIMIZER.init(networks)),
            rewards=RunningMeanStd.initialize(width),
            advantages=RunningMeanStd.initialize(width),
            statistics=TrainingStatistics.initialize(self.setup),
            method_state=self.method.init(self.setup, spec.stacked_obs.size, rng),
            replay=ReplayBuffer.initialize(rollout_shapes, capacity, spec.obs.images),
        )

    def get_behavior_policy(self, state: SACState, progress: TrainingProgress) -> WarmupPolicy:
        # A policy from an earlier run fills the replay buffer with better transitions than random actions do.
        num_random_iterations = 0 if self.from_trained_policy else self.warmup_iterations
        return WarmupPolicy(state.policy, progress.iteration < num_random_iterations)

    def update(
        self,
        state: SACState,
        rollout: Transition,
        seed: Seed,
        progress: TrainingProgress,
        scheduler: Scheduler = TRACING_SCHEDULER,
    ) -> tuple[SACState, Metrics]:
        state, replay = self.detach_replay(state)
        assert replay is not None

        def train_on_replay(state: SACState) -> tuple[SACState, Metrics]:
            state, batches = scheduler.run(self._sample_batches, state, replay, seed)
            critics, value_loss = scheduler.run_async(self._train_critics, state, batches, progress)
            state, metrics = scheduler.run(self._train_actor, state, batches, seed, progress)
            return state._replace(critics=critics), {**metrics, "value_loss": scheduler.wait(value_loss)}

        warmup_finished = progress.iteration >= self.warmup_iterations
        state, training_metrics = scheduler.run_if(warmup_finished, train_on_replay, state)
        # No stage above reads `rollout`, so it can still be in progress until here.
        state, metrics = scheduler.run(self._update_statistics, state, rollout, seed, progress)
        state = self.attach_replay(state, scheduler.run(self._add_to_replay, replay, rollout, state.log_temperature))
        return state, {**metrics, **training_metrics, "warmup_finished": warmup_finished}

    def detach_replay(self, state: SACState) -> tuple[SACState, ReplayBuffer | None]:
        return state._replace(replay=None), state.replay

    def attach_replay(self, state: SACState, replay: ReplayBuffer | None) -> SACState:
        return state._replace(replay=replay)

    def get_learning_rate(self, progress: TrainingProgress) -> Scalar:
        """The rate is constant, then falls linearly to 0 over the last `_ANNEALED_FRACTION` of training."""
        initial_rate = self.settings.learning_rate
        schedule = optax.linear_schedule(initial_rate, 0.0 if self.settings.anneal else initial_rate, 1)
        annealing_progress = 1 - (1 - progress.fraction) / _ANNEALED_FRACTION
        return jnp.asarray(schedule(annealing_progress))

    def compute_reward_scales(self, state: SACState) -> Float[Array, "1 columns"]:
        """Return the root mean square of each stream's reward, or 1 while all its rewards have been 0."""
        mean_squares = state.rewards.variance + state.rewards.mean**2
        pooled = [
            jnp.full(stream.width, mean_squares[self.streams.columns[stream.name]].mean())
            for stream in self.streams.streams
        ]
        pooled_squares = jnp.concatenate(pooled)[None]
        return jnp.sqrt(jnp.where(pooled_squares > 0, pooled_squares, 1))

    def build_lens(self, state: SACState) -> Lens:
        def predict_values(batch: Transition, latent: Float[Array, "batch latent"]) -> Values:
            mode_noise = jnp.ones((len(latent), state.policy.noise_size))  # noise of 1 selects the most likely action
            q_values, _ = compute_policy_q_values(
                state.critics.networks, self.streams, state.policy, batch._replace(latent=latent), mode_noise
            )
            return q_values * self.compute_reward_scales(state)

        return self.streams.build_lens(state.policy, state.statistics, state.advantages.std, predict_values)

    def update_statistics(
        self, state: SACState, rollout: Transition, seed: Seed, progress: TrainingProgress
    ) -> tuple[SACState, Metrics]:
        """Update the normalizer, the training statistics and the method's state with the new rollout."""
        final_return = jnp.where(rollout.ended, rollout.earned, jnp.nan)
        batch = state.policy.stack_batch(rollout._replace(final_return=final_return).flatten())
        batch = _clip_feature_spikes(state, batch)
        statistics = state.statistics.update(batch, self.setup)
        state = state._replace(policy=state.policy.update_normalizer(batch), statistics=statistics)
        lens = self.build_lens(state)._replace(progress=progress.fraction)
        key = jax.random.fold_in(make_prng_key(seed), _OBSERVE_KEY)
        method_state = self.method.observe(state.method_state, batch, lens, key)
        metrics = {**compute_rollout_metrics(batch, statistics, self.setup), **self.method.metrics(method_state, lens)}
        return state._replace(method_state=method_state), metrics

    def sample_batches(self, state: SACState, replay: ReplayBuffer, seed: Seed) -> tuple[SACState, SACBatch]:
        """Sample the block's minibatches, fit the method on them, and compute their Q targets."""
        settings = self.settings
        num_samples = settings.updates * settings.batch
        key = jax.random.fold_in(make_prng_key(seed), _SAMPLE_KEY)
        replay_key, fit_key, noise_key, latent_key = jax.random.split(key, 4)
        sequences = state.policy.stack_batch(replay.sample(replay_key, num_samples, settings.n_step))
        features = _clip_feature_spikes(state, sequences.flatten()).features
        sequences = sequences._replace(features=features.reshape(sequences.features.shape))
        batch = take_rows(sequences, jnp.int32(0))
        lens = self.build_lens(state)

        def fit(method_state: PyTree, inputs: tuple[Transition, PRNGKeyArray]) -> tuple[PyTree, None]:
            minibatch, key = inputs
            return self.method.fit(method_state, minibatch, lens, key), None

        fit_inputs = (self._split_into_minibatches(batch), jax.random.split(fit_key, settings.updates))
        method_state, _ = jax.lax.scan(fit, state.method_state, fit_inputs)

        # Relabel a fraction `settings.sharing` of each minibatch with random latents, so that every latent learns
        # from the transitions of the others.
        is_relabeled = np.arange(num_samples) % settings.batch < settings.sharing * settings.batch
        random_latent = self.setup.latents.sample_for_training(latent_key, (num_samples,))
        batch = batch._replace(latent=jnp.where(is_relabeled[:, None], random_latent, batch.latent))
        sequences = sequences._replace(latent=jnp.broadcast_to(batch.latent, sequences.latent.shape))

        rewards = self.streams.compute_rewards(method_state, sequences.flatten(), lens)
        rewards = rewards.reshape(settings.n_step, num_samples, -1)
        reward_statistics = state.rewards.update(rewards[0], batch.valid, decay=_REWARD_STATISTICS_DECAY)
        state = state._replace(method_state=method_state, rewards=reward_statistics)
        noise = jax.random.uniform(noise_key, (num_samples, state.policy.noise_size))
        q_target = self.compute_q_targets(state, sequences, rewards, noise)

        state = state._replace(advantages=self._update_advantage_statistics(state, batch, noise))
        scales = self.compute_reward_scales(state)
        weights = self.streams.compute_weights(method_state, batch, self.build_lens(state)) * scales / scales[:, :1]
        return state, self.setup.devices.shard(self._split_into_minibatches(SACBatch(batch, q_target, weights)), axis=1)

    def compute_q_targets(
        self, state: SACState, sequences: Transition, rewards: Float[Array, "n_step batch columns"], noise: Noise
    ) -> Values:
        """sum_{t<n} gamma^t r_t / scale + gamma^n (Q_target(s_n, a) - temperature * log pi(a | s_n)), a ~ pi.

        n is the number of valid steps in each of `sequences` [n_step, batch]. The second term is 0 after termination,
        and only streams with `entropy=True` include its log-probability.
        """
        gamma = self.settings.gamma
        length = sequences.valid.sum(0)
        discounts = gamma ** np.arange(self.settings.n_step, dtype=np.float32)[:, None, None]
        discounted_rewards = jnp.where(sequences.valid[..., None], discounts * rewards, 0)
        n_step_return = discounted_rewards.sum(0) / self.compute_reward_scales(state)
        last = jax.tree.map(lambda field: field[jnp.maximum(length - 1, 0), jnp.arange(len(length))], sequences)
        next_q_values, log_prob = compute_policy_q_values(
            state.critics.target_networks, self.streams, state.policy, state.policy.advance_batch(last), noise
        )
        has_entropy = self.streams.map_columns(lambda stream: stream.entropy)
        next_value = next_q_values - has_entropy * jnp.exp(state.log_temperature) * log_prob[:, None]
        return n_step_return + jnp.where(last.terminated, 0, gamma**length)[:, None] * next_value

    def train_critics(
        self, state: SACState, batches: SACBatch, progress: TrainingProgress
    ) -> tuple[TwinCritics, Scalar]:
        learning_rate = self.get_learning_rate(progress)
        column_weights = self.streams.map_columns(
            lambda stream: (1 if stream is TASK else _AUXILIARY_STREAM_WEIGHT) / stream.width
        )

        def compute_loss(networks: TwinNetworks, batch: SACBatch) -> Scalar:
            predictions = predict_q_values(networks, state.policy, batch.transitions)
            first_error, second_error = (column_weights * (q_values - batch.q_target) ** 2 for q_values in predictions)
            return masked_mean((first_error + second_error).sum(-1), batch.transitions.valid) / 2

        def step(carry: _CriticCarry, batch: SACBatch) -> tuple[_CriticCarry, Scalar]:
            networks, optimizer_state = carry
            loss, gradients = jax.value_and_grad(compute_loss)(networks, batch)
            return _OPTIMIZER.step(networks, optimizer_state, gradients, learning_rate), loss

        initial_carry = (state.critics.networks, state.critics.optimizer_state)
        (networks, optimizer_state), losses = jax.lax.scan(step, initial_carry, batches)
        block_tau = 1 - (1 - self.settings.tau) ** self.settings.updates  # one Polyak update for the whole block
        target_networks = optax.incremental_update(networks, state.critics.target_networks, block_tau)
        return TwinCritics(networks, target_networks, optimizer_state), losses.mean()

    def compute_actor_loss(
        self, parameters: _ActorParameters, state: SACState, batch: SACBatch, noise: Noise, key: PRNGKeyArray
    ) -> tuple[Scalar, Float[Array, "2"]]:
        """Return penalty - mean(weighted Q + temperature * entropy) + temperature loss, and [entropy, penalty]."""
        actor, log_temperature = parameters
        policy = state.policy.with_actor(actor)
        transitions = batch.transitions
        q_values, log_prob = compute_policy_q_values(state.critics.networks, self.streams, policy, transitions, noise)
        entropy = -masked_mean(log_prob, transitions.valid)
        objective = masked_mean((batch.stream_weights * q_values).sum(-1), transitions.valid)
        # Entropy is part of the task's value. Unweighted, it would make a member with a low task weight noisy.
        task_entropy = -masked_mean(batch.stream_weights[:, 0] * log_prob, transitions.valid)
        objective += jax.lax.stop_gradient(jnp.exp(log_temperature)) * task_entropy
        lens = self.build_lens(state._replace(policy=policy))
        penalty = self.method.penalty(state.method_state, transitions, lens, key)
        target_entropy = self.settings.target_entropy * policy.spec.actions.size
        temperature_loss = log_temperature * jax.lax.stop_gradient(entropy - target_entropy)
        return penalty - objective + temperature_loss, jnp.stack([entropy, penalty])

    def train_actor(
        self, state: SACState, batches: SACBatch, seed: Seed, progress: TrainingProgress
    ) -> tuple[SACState, Metrics]:
        learning_rate = self.get_learning_rate(progress)

        def step(
            carry: _ActorCarry, inputs: tuple[SACBatch, Noise, PRNGKeyArray]
        ) -> tuple[_ActorCarry, Float[Array, "2"]]:
            parameters, optimizer_state = carry
            gradients, metrics = jax.grad(self.compute_actor_loss, has_aux=True)(parameters, state, *inputs)
            return _OPTIMIZER.step(parameters, optimizer_state, gradients, learning_rate), metrics

        batches = jax.tree.map(lambda field: field[:: self.settings.actor_every], batches)
        noise_key, penalty_key = jax.random.split(jax.random.fold_in(make_prng_key(seed), _ACTOR_KEY))
        noise = jax.random.uniform(noise_key, (*batches.transitions.valid.shape, state.policy.noise_size))
        initial_carry = ((state.policy.actor, state.log_temperature), state.actor_optimizer_state)
        inputs = (batches, noise, jax.random.split(penalty_key, len(noise)))
        ((actor, log_temperature), optimizer_state), metrics = jax.lax.scan(step, initial_carry, inputs)
        state = state._replace(
            policy=state.policy.with_actor(actor),
            log_temperature=log_temperature,
            actor_optimizer_state=optimizer_state,
        )
        entropy, penalty = metrics.mean(0)
        return state, {"entropy": entropy, "penalty": penalty, "temperature": jnp.exp(log_temperature)}

    def _split_into_minibatches(self, tree: PyTree) -> PyTree:
        leading_shape = (self.settings.updates, self.settings.batch)
        return jax.tree.map(lambda field: field.reshape(*leading_shape, *field.shape[1:]), tree)

    def _update_advantage_statistics(self, state: SACState, batch: Transition, noise: Noise) -> RunningMeanStd:
        """Estimate each stream's advantage variance from (Q(s, a) - Q(s, b)) / sqrt(2), for two sampled actions."""
        indices = jnp.arange(min(len(noise), _ADVANTAGE_SAMPLE_SIZE))
        batch = batch.take(indices)
        evaluate_policy = partial(compute_policy_q_values, state.critics.networks, self.streams, state.policy, batch)
        first_q_values, _ = evaluate_policy(noise[indices])
        second_q_values, _ = evaluate_policy(noise[::-1][indices])
        advantage = (first_q_values - second_q_values) * self.compute_reward_scales(state) / 2**0.5
        return state.advantages.update(advantage, batch.valid, decay=_ADVANTAGE_STATISTICS_DECAY)


def _clip_feature_spikes(state: SACState, batch: Transition) -> Transition:
    return batch._replace(features=state.statistics.features.clip_spikes(batch.features, batch.valid))


def _add_to_replay(replay: ReplayBuffer, rollout: Transition, log_temperature: Scalar) -> ReplayBuffer:
    # In a fused program, XLA copies the whole buffer unless a data dependency orders this write after the update's
    # reads. A NaN temperature ends training as diverged, so the position is unchanged in any run that continues.
    position = jnp.where(jnp.isnan(log_temperature), 0, replay.num_rows_written)
    return replay._replace(num_rows_written=position).add(rollout)
