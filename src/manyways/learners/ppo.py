"""Proximal policy optimization, with a separate critic that predicts every value stream."""

from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree
from pydantic import Field

from manyways.core.method import Lens, Method, Setup, TrainingStatistics
from manyways.core.task import Task
from manyways.core.transition import Transition, merge_leading_axes
from manyways.learners.base import Learner, LearnerSettings, Seed, TrainingProgress, compute_default_rollout_size
from manyways.learners.latent_relabeling import RelabeledSteps
from manyways.learners.metrics import Metrics, compute_rollout_metrics
from manyways.learners.minibatches import (
    Carry,
    MinibatchStep,
    Sequences,
    ValidIndices,
    find_valid_indices,
    fold_minibatches,
)
from manyways.learners.stages import TRACING_SCHEDULER, Scheduler, Stage
from manyways.learners.trust_region import estimate_kl, estimate_rollout_kl, project_to_trust_region
from manyways.numerics.arrays import expand_leading_dims, masked_mean
from manyways.numerics.devices import is_cpu_backend
from manyways.numerics.optimizers import Adam
from manyways.numerics.returns import backfill_episode_returns, compute_gae
from manyways.numerics.running_stats import RunningMeanStd
from manyways.numerics.seeding import make_prng_key
from manyways.numerics.stored_keys import stored_keys
from manyways.policy.modulation import decay_modulation
from manyways.policy.network import Network
from manyways.policy.policy import Actor, Policy

# Styles are properties of whole episodes, so long episodes need more steps, and a discount that sees their end.
_DEFAULT_EPISODES = 2000
_DEFAULT_STEP_BOUNDS = (1_000_000, 2_000_000)
_HORIZONS_PER_EPISODE = 3
_DEFAULT_GAMMA_BOUNDS = (0.99, 0.997)
_DEFAULT_MAX_KL = 0.05
# With less, self-play narrows to a few openings, and never learns to answer the others.
_TURN_BASED_SELF_PLAY_ENTROPY = 0.1
# With steps this slow, a full-size rollout takes a minute, and the update's cost is negligible.
_SLOW_STEP_SECONDS = 0.01
_SLOW_ENV_SETTINGS = {"epochs": 10, "minibatches": 4}
_CRITIC_DECAY_FRACTION = 0.3  # of `modulation_decay`; values differ between latents more than good actions do
_RETURN_STATISTICS_DECAY = 0.95
_ADVANTAGE_STATISTICS_DECAY = 0.9
_MIN_ADVANTAGE_STD = 1e-8  # before the first reward, advantages are rounding noise that must not be scaled up
_MAX_LOG_RATIO = 20  # keeps exp(log_ratio) finite
# By default XLA moves the actor's many small operations between cores, which costs more than it saves.
_ACTOR_XLA_SCHEDULER = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
_TARGETS_KEY, _ACTOR_KEY, _CRITIC_KEY, _RELABEL_KEY = range(4)

Indices = Int[Array, "*minibatch"]  # [time, sequences] for a recurrent actor
Mask = Bool[Array, "*minibatch"]
Scalar = Float[Array, ""]
Values = Float[Array, "batch columns"]
_ActorCarry = tuple[Actor, optax.OptState, Float[Array, "3"]]


class PPOSettings(LearnerSettings):
    envs: int = Field(32, ge=1, le=1_000_000)
    rollout: int = Field(128, ge=1, le=1_000_000)
    epochs: int = Field(4, ge=1, le=1000)
    minibatches: int = Field(16, ge=1, le=100_000)
    learning_rate: float = Field(2e-3, gt=0)
    anneal: bool = True
    gamma: float = Field(0.99, ge=0, le=1)
    gae_lambda: float = Field(0.95, ge=0, le=1)
    clip: float = Field(0.2, gt=0)
    entropy: float = Field(0.01, ge=0)
    max_grad_norm: float = Field(0.5, ge=0)
    max_kl: float = Field(0.0, ge=0)  # of one iteration's update; 0 is unbounded, as in stored configs that lack it
    # New runs with a ball of latents have other defaults for the next two. These are for stored configs.
    sharing: float = Field(0.0, ge=0, lt=1)  # see `RelabeledSteps`
    modulation_decay: float = Field(0.0, ge=0)  # see `decay_modulation`


@stored_keys("network", "optimizer_state")
class Critic(NamedTuple):
    network: Network
    optimizer_state: optax.OptState


@stored_keys("policy", "actor_optimizer_state", "critic", "returns", "advantages", "statistics", "method_state")
class PPOState(NamedTuple):
    policy: Policy
    actor_optimizer_state: optax.OptState
    critic: Critic
    returns: RunningMeanStd  # the critic predicts standardized returns, so the reward's scale does not matter
    advantages: RunningMeanStd
    statistics: TrainingStatistics
    method_state: PyTree


class PPOTargets(NamedTuple):
    """Training targets for a flattened rollout. The rollout is not included: a stage copies what it returns."""

    final_return: Float[Array, " batch"]
    advantage: Float[Array, " batch"]  # the weighted sum over the streams, standardized
    value_target: Values  # standardized
    valid_indices: ValidIndices
    relabeled: RelabeledSteps | None

    def take_minibatch(self, rollout: Transition, indices: Indices, valid: Mask) -> Transition:
        transitions = rollout.flatten()._replace(final_return=self.final_return)
        return transitions.take(indices)._replace(valid=valid)


def compute_clipped_objective(
    log_ratio: Float[Array, " batch"], advantage: Float[Array, " batch"], clip: float
) -> Float[Array, " batch"]:
    """min(r * advantage, clip(r, 1 - clip, 1 + clip) * advantage), where r = exp(log_ratio)."""
    ratio = jnp.exp(jnp.minimum(log_ratio, _MAX_LOG_RATIO))
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


class PPO(Learner[PPOSettings, PPOState]):
    name = "ppo"
    inherited_fields = MappingProxyType(
        {
            "actor_optimizer_state": "the actor's optimizer state",
            "critic": "the critic",
            "returns": "the return statistics",
            "advantages": "the advantage statistics",
            "statistics": "the feature statistics",
            "method_state": "the method's state",
        }
    )

    def __init__(self, settings: PPOSettings, method: Method, setup: Setup, from_trained_policy: bool = False) -> None:
        super().__init__(settings, method, setup, from_trained_policy)
        self.optimizer = Adam(settings.max_grad_norm or None)
        self._compute_targets = Stage(self.compute_targets, setup.devices.compile)
        self._train_actor = Stage(
            self.train_actor, lambda stage: setup.devices.compile(stage, xla_cpu_scheduler_type=_ACTOR_XLA_SCHEDULER)
        )
        self._train_critic = Stage(self.train_critic, setup.devices.compile)

    @classmethod
    def get_config_defaults(cls, task: Task) -> dict[str, Any]:
        if (task.env_factory.step_seconds or 0) >= _SLOW_STEP_SECONDS:
            batch = compute_default_rollout_size(task, num_slots=8, min_envs=2, num_steps=256) | _SLOW_ENV_SETTINGS
        else:
            num_slots = 64 if task.env_factory.is_jittable else 32
            batch = compute_default_rollout_size(task, num_slots, min_envs=8, num_steps=4096)
        # A Gaussian's entropy is unbounded, so a bonus would widen it past the action bounds.
        entropy = 0.01 if task.actions.choices else 0.0
        if task.actions.choices and task.spec.turn_based and task.spec.rewards == "zero-sum":
            entropy = _TURN_BASED_SELF_PLAY_ENTROPY
        defaults: dict[str, Any] = {"steps": _DEFAULT_STEP_BOUNDS[0], "ppo": {**batch, "entropy": entropy}}
        defaults["ppo"]["max_kl"] = _DEFAULT_MAX_KL
        if not task.uses_default_time_limit:
            defaults["steps"] = int(np.clip(_DEFAULT_EPISODES * task.max_steps, *_DEFAULT_STEP_BOUNDS))
            gamma = np.clip(1 - _HORIZONS_PER_EPISODE / task.max_steps, *_DEFAULT_GAMMA_BOUNDS)
            defaults["ppo"]["gamma"] = round(float(gamma), 4)
        return defaults

    def init(self, policy: Policy, rng: np.random.Generator, rollout_shapes: Transition) -> PPOState:
        critic_network = policy.spec.build_network(self.streams.width, rng, critic=True)
        return PPOState(
            policy=policy,
            actor_optimizer_state=self.optimizer.init(policy.actor),
            critic=Critic(critic_network, self.optimizer.init(critic_network)),
            returns=RunningMeanStd.initialize(self.streams.width),
            advantages=RunningMeanStd.initialize(self.streams.width),
            statistics=TrainingStatistics.initialize(self.setup),
            method_state=self.method.init(self.setup, policy.spec.stacked_obs.size, rng),
        )

    def get_behavior_policy(self, state: PPOState, progress: TrainingProgress) -> Policy:
        return state.policy

    def update(
        self,
        state: PPOState,
        rollout: Transition,
        seed: Seed,
        progress: TrainingProgress,
        scheduler: Scheduler = TRACING_SCHEDULER,
    ) -> tuple[PPOState, Metrics]:
        state, targets, metrics = scheduler.run(self._compute_targets, state, rollout, seed, progress)
        # The networks share no weights, so the critic can train concurrently with the actor and the next rollout.
        critic, value_loss = scheduler.run_async(self._train_critic, state, rollout, targets, seed, progress)
        policy, optimizer_state, actor_metrics = scheduler.run(
            self._train_actor, state, rollout, targets, seed, progress
        )
        state = state._replace(policy=policy, actor_optimizer_state=optimizer_state, critic=critic)
        return state, {**metrics, **actor_metrics, "value_loss": value_loss}

    def get_learning_rate(self, progress: TrainingProgress) -> Scalar:
        initial_rate = self.settings.learning_rate
        schedule = optax.linear_schedule(initial_rate, 0.0 if self.settings.anneal else initial_rate, 1)
        # The first rollout is collected with an empty normalizer, so it is used only to update the normalizer.
        return jnp.where(jnp.greater(progress.iteration, 0), schedule(progress.fraction), 0)

    def predict_values(self, state: PPOState, batch: Transition, latent: Float[Array, "batch latent"]) -> Values:
        standardized = state.critic.network(state.policy.compute_network_inputs(batch), latent)
        mean = expand_leading_dims(state.returns.mean, standardized)
        return jnp.add(mean, expand_leading_dims(state.returns.std, standardized) * standardized)

    def build_lens(self, state: PPOState) -> Lens:
        value_function = partial(self.predict_values, state)
        return self.streams.build_lens(state.policy, state.statistics, state.advantages.std, value_function)

    def compute_targets(
        self, state: PPOState, rollout: Transition, seed: Seed, progress: TrainingProgress
    ) -> tuple[PPOState, PPOTargets, Metrics]:
        """Update the statistics and the method's state, then compute advantages (GAE) and value targets."""
        final_return = backfill_episode_returns(rollout.earned, rollout.ended)
        batch = state.policy.stack_batch(rollout._replace(final_return=final_return).flatten())
        valid_indices = find_valid_indices(batch.valid)
        batch = batch._replace(features=state.statistics.features.clip_spikes(batch.features, batch.valid))
        state = state._replace(statistics=state.statistics.update(batch, self.setup))
        lens = self.build_lens(state)._replace(progress=progress.fraction)
        method_state = self._update_method(state.method_state, batch, valid_indices, lens, seed)

        value, next_value = self._predict_rollout_values(state, rollout)
        reward = self.streams.compute_rewards(method_state, batch, lens)
        rollout_shape = (*rollout.valid.shape, self.streams.width)
        advantage = compute_gae(
            reward.reshape(rollout_shape),
            value.reshape(rollout_shape),
            next_value.reshape(rollout_shape),
            rollout.terminated,
            rollout.ended | ~rollout.valid,
            self.settings.gamma,
            self.settings.gae_lambda,
        )
        advantage = merge_leading_axes(advantage)
        state = state._replace(
            method_state=method_state,
            returns=state.returns.update(value + advantage, batch.valid, decay=_RETURN_STATISTICS_DECAY),
            advantages=state.advantages.update(advantage, batch.valid, decay=_ADVANTAGE_STATISTICS_DECAY),
        )

        lens = self.build_lens(state)

        def weight_advantages(batch: Transition) -> Float[Array, "batch 1"]:
            return (advantage * self.streams.compute_weights(method_state, batch, lens)).sum(-1, keepdims=True)

        weighted = weight_advantages(batch)
        weighted_statistics = RunningMeanStd.initialize(1).update(weighted, batch.valid)

        def standardize(weighted: Float[Array, "batch 1"]) -> Float[Array, " batch"]:
            return weighted_statistics.standardize(weighted, min_std=_MIN_ADVANTAGE_STD)[:, 0]

        relabeled = None
        if self.settings.sharing and not state.policy.spec.network.recurrent:
            relabeled = RelabeledSteps.build(
                state.policy,
                batch,
                standardize(weighted),
                lambda batch: standardize(weight_advantages(batch)),
                self.settings.sharing,
                jax.random.fold_in(make_prng_key(seed), _RELABEL_KEY),
            )
        targets = PPOTargets(
            final_return=merge_leading_axes(final_return),
            advantage=standardize(weighted),
            value_target=state.returns.standardize(value + advantage),
            valid_indices=valid_indices,
            relabeled=relabeled,
        )
        metrics = compute_rollout_metrics(batch, state.statistics, self.setup)
        return state, targets, {**metrics, **self.method.metrics(method_state, lens)}

    def compute_actor_loss(
        self, actor: Actor, state: PPOState, batch: Transition, advantage: Float[Array, "*batch"], key: PRNGKeyArray
    ) -> tuple[Scalar, Float[Array, "3"]]:
        """Return penalty - mean(clipped objective + `settings.entropy` * entropy), and [entropy, kl, penalty]."""
        policy = state.policy.with_actor(actor)
        if policy.spec.network.recurrent:
            distribution = policy.compute_sequence_distribution(batch)
            batch, advantage = merge_leading_axes((batch, advantage))
        else:
            distribution = policy.compute_distribution(batch, batch.latent)
        lens = self.build_lens(state._replace(policy=policy))
        log_ratio = distribution.log_prob(batch.action) - batch.log_prob
        entropy = distribution.entropy()
        objective = compute_clipped_objective(log_ratio, advantage, self.settings.clip)
        objective += self.settings.entropy * entropy
        penalty = self.method.penalty(state.method_state, state.policy.stack_batch(batch), lens, key)
        approximate_kl = estimate_kl(log_ratio, batch.valid)
        metrics = jnp.stack([masked_mean(entropy, batch.valid), approximate_kl, penalty])
        return jnp.subtract(penalty, masked_mean(objective, batch.valid)), metrics

    def train_actor(
        self, state: PPOState, rollout: Transition, targets: PPOTargets, seed: Seed, progress: TrainingProgress
    ) -> tuple[Policy, optax.OptState, Metrics]:
        learning_rate = self.get_learning_rate(progress)

        def step(carry: _ActorCarry, indices: Indices, valid: Mask, key: PRNGKeyArray) -> _ActorCarry:
            actor, optimizer_state, _ = carry
            batch = targets.take_minibatch(rollout, indices, valid)
            advantage = targets.advantage[indices]
            if targets.relabeled is not None:
                batch, advantage = targets.relabeled.sample(batch, indices, jax.random.fold_in(key, _RELABEL_KEY))
            compute_gradients = jax.grad(self.compute_actor_loss, has_aux=True)
            gradients, metrics = compute_gradients(actor, state, batch, advantage, key)
            actor, optimizer_state = self.optimizer.step(actor, optimizer_state, gradients, learning_rate)
            actor = decay_modulation(actor, self.settings.modulation_decay, learning_rate)
            _, kl, _ = metrics
            return self._bound_update(state.policy.actor, actor, kl), optimizer_state, metrics

        key = jax.random.fold_in(make_prng_key(seed), _ACTOR_KEY)
        initial_carry = (state.policy.actor, state.actor_optimizer_state, jnp.zeros(3))
        if state.policy.spec.network.recurrent:
            carry = self._run_sequence_epochs(step, initial_carry, rollout, key)
        else:
            carry = self._run_epochs(step, initial_carry, targets.valid_indices, key)
        actor, optimizer_state, (entropy, kl, penalty) = carry
        if self.settings.max_kl:
            # Each minibatch measures the KL before its own step, so the last step is still unchecked.
            final_kl = estimate_rollout_kl(state.policy.with_actor(actor), rollout)
            actor = self._bound_update(state.policy.actor, actor, final_kl)
        policy = state.policy.with_actor(actor).update_normalizer(rollout.flatten())
        return policy, optimizer_state, {"entropy": entropy, "kl": kl, "penalty": penalty}

    def train_critic(
        self, state: PPOState, rollout: Transition, targets: PPOTargets, seed: Seed, progress: TrainingProgress
    ) -> tuple[Critic, Scalar]:
        """Minimize the squared error to the value targets, with equal weight on each stream."""
        learning_rate = self.get_learning_rate(progress)
        column_weights = self.streams.map_columns(lambda stream: 1 / stream.width)

        def compute_loss(network: Network, batch: Transition, value_target: Values) -> Scalar:
            predicted = network(state.policy.compute_network_inputs(batch), batch.latent)
            return masked_mean((column_weights * (predicted - value_target) ** 2).sum(-1), batch.valid) / 2

        def step(carry: tuple[Critic, Scalar], indices: Indices, valid: Mask, _: PRNGKeyArray) -> tuple[Critic, Scalar]:
            network, optimizer_state = carry[0]
            batch = targets.take_minibatch(rollout, indices, valid)
            loss, gradients = jax.value_and_grad(compute_loss)(network, batch, targets.value_target[indices])
            network, optimizer_state = self.optimizer.step(network, optimizer_state, gradients, learning_rate)
            decay = _CRITIC_DECAY_FRACTION * self.settings.modulation_decay
            return Critic(decay_modulation(network, decay, learning_rate), optimizer_state), loss

        key = jax.random.fold_in(make_prng_key(seed), _CRITIC_KEY)
        return self._run_epochs(step, (state.critic, jnp.zeros(())), targets.valid_indices, key)

    def _bound_update(self, initial_actor: Actor, actor: Actor, kl: Scalar) -> Actor:
        max_kl = self.settings.max_kl
        return project_to_trust_region(initial_actor, actor, kl, max_kl) if max_kl else actor

    def _update_method(
        self, method_state: PyTree, batch: Transition, valid_indices: ValidIndices, lens: Lens, seed: Seed
    ) -> PyTree:
        def fit(method_state: PyTree, indices: Indices, valid: Mask, key: PRNGKeyArray) -> PyTree:
            return self.method.fit(method_state, batch.take(indices)._replace(valid=valid), lens, key)

        observe_key, fit_key = jax.random.split(jax.random.fold_in(make_prng_key(seed), _TARGETS_KEY))
        method_state = self.method.observe(method_state, batch, lens, observe_key)
        settings = self.settings
        return fold_minibatches(fit, method_state, valid_indices, fit_key, settings.epochs, settings.minibatches)

    def _predict_rollout_values(self, state: PPOState, rollout: Transition) -> tuple[Values, Values]:
        """Return V(obs) and V(next_obs) for the flattened rollout."""

        def predict(batch: Transition) -> Values:
            return self.predict_values(state, batch, batch.latent)

        def predict_next(batch: Transition) -> Values:
            return predict(state.policy.advance_batch(batch))

        def predict_next_if_needed(time_step: tuple[Bool[Array, ""], Transition, Values]) -> Values:
            # Within an episode V(next_obs) is the next time step's V(obs); only truncations need a forward pass.
            needs_bootstrap, batch, following_value = time_step
            return jax.lax.cond(needs_bootstrap, lambda: predict_next(batch), lambda: following_value)

        if not is_cpu_backend():
            return predict(rollout.flatten()), predict_next(rollout.flatten())
        value = jax.lax.map(predict, rollout)
        needs_bootstrap = jnp.any(rollout.truncated, axis=1).at[-1].set(True)
        next_value = jax.lax.map(predict_next_if_needed, (needs_bootstrap, rollout, jnp.roll(value, -1, 0)))
        return merge_leading_axes(value), merge_leading_axes(next_value)

    def _run_sequence_epochs(
        self, step: MinibatchStep[Carry], carry: Carry, rollout: Transition, key: PRNGKeyArray
    ) -> Carry:
        """Like `_run_epochs`, with minibatches of whole sequences."""
        sequences = Sequences.split_rollout(rollout.valid, self.settings.minibatches)

        def sequence_step(carry: Carry, indices: Indices, valid: Mask, key: PRNGKeyArray) -> Carry:
            return step(carry, *sequences.take(indices, valid), key)

        return self._run_epochs(sequence_step, carry, find_valid_indices(sequences.valid.any(0)), key)

    def _run_epochs(
        self, step: MinibatchStep[Carry], carry: Carry, valid_indices: ValidIndices, key: PRNGKeyArray
    ) -> Carry:
        settings = self.settings
        devices = self.setup.devices

        def sharded_step(carry: Carry, indices: Indices, valid: Mask, key: PRNGKeyArray) -> Carry:
            indices, valid = devices.shard((indices, valid))
            return devices.replicate(step(carry, indices, valid, key))

        return fold_minibatches(sharded_step, carry, valid_indices, key, settings.epochs, settings.minibatches)
