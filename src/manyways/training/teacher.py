"""The stage before the training loop of a run with a teacher: clone the teacher, then fit the critics to the clone.

The stage ends in an ordinary learner state, so a checkpoint needs nothing else, and a resumed run needs no teacher.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from manyways.builders.run_spec import RunSpec
from manyways.config.cloning import CloningSettings
from manyways.core.errors import InputError
from manyways.learners.sac import SAC, SACState
from manyways.numerics.optimizers import Adam
from manyways.numerics.seeding import derive_seed, make_prng_key
from manyways.policy.distribution import Distribution
from manyways.policy.policy import Actor, Policy
from manyways.training.teacher_data import LabeledSteps, load_demonstrations, query_teacher
from manyways.training.threaded_executor import ThreadedExecutor
from manyways.training.trainer import Trainer

# The automatic length of each phase, and the largest fraction of `steps` that it may take.
_LABELED_STEPS = 32_768
_MAX_LABELED_FRACTION = 0.5
_CRITIC_STEPS = 20_000
_MAX_CRITIC_FRACTION = 0.25
_MAX_ROUNDS = 8
_BATCH_SIZE = 256
_LEARNING_RATE = 3e-3
_OPTIMIZER = Adam(max_norm=1.0)
_NORMALIZER_SAMPLE_SIZE = 2048
_NORMALIZER_COUNT = 200_000  # with a smaller weight, the first rollouts would shift the clone's inputs
_MAX_SQUASHED_TARGET = 0.98  # tanh reaches 1 only where its gradient vanishes
_TEACHER_SEED = 7  # the branch of the run's seed


def apply_teacher(trainer: Trainer) -> None:
    """Initialize a new `trainer` from the run's teacher, if it has one. The steps and seconds count as training."""
    config = trainer.run_spec.config
    if config.teacher is None:
        return
    _check_teacher(trainer.run_spec)
    start_time = time.perf_counter()
    rng = np.random.default_rng(derive_seed(config.seed, _TEACHER_SEED))
    if trainer.run_spec.user_code.teacher is None:
        demonstrations = load_demonstrations(Path(config.teacher).expanduser(), trainer.policy.spec)
        policy = _update_normalizer(trainer.policy, demonstrations.sample(_NORMALIZER_SAMPLE_SIZE, rng))
        policy = clone_actions(policy, demonstrations, config.cloning, config.cloning.updates, rng)
    else:
        policy = _run_dagger(trainer, trainer.run_spec.user_code.teacher, rng)
    normalizer = policy.normalizer._replace(count=np.full_like(policy.normalizer.count, _NORMALIZER_COUNT))
    policy = jax.device_get(replace(policy, normalizer=normalizer))
    trainer.learner_state = trainer.learner_state._replace(policy=policy)
    trainer.rollout_state = trainer.start_episodes()
    _train_critics(trainer)
    trainer.counters.seconds += time.perf_counter() - start_time


def compute_cloning_loss(
    distribution: Distribution, action: Float[Array, "batch action"], smoothing: float, std: float
) -> Float[Array, ""]:
    """Return mean(cross_entropy(target, p) + |mode - action|^2 / (2 std^2) + |log_std - log(std)|^2).

    target = (1 - smoothing) * one_hot(action) + smoothing * uniform(legal options). Maximum likelihood would give a
    deterministic teacher's clone no entropy, and so no exploration from which styles could form.
    """
    choice_count, option_count = distribution.logits.shape[-2:]
    discrete, continuous = jnp.split(action, [choice_count], -1)
    legal = jnp.ones(distribution.logits.shape, bool) if distribution.legal is None else distribution.legal
    target = (1 - smoothing) * jax.nn.one_hot(discrete.astype(jnp.int32), option_count)
    target += smoothing * legal / legal.sum(-1, keepdims=True)
    cross_entropy = -(target * distribution.log_probs).sum((-2, -1))
    if distribution.squash:
        continuous = continuous.clip(-_MAX_SQUASHED_TARGET, _MAX_SQUASHED_TARGET)
    mode_loss = (distribution.mode()[:, choice_count:] - continuous) ** 2 / (2 * std**2)
    std_loss = (distribution.log_std - jnp.log(std)) ** 2
    return jnp.mean(cross_entropy + (mode_loss + std_loss).sum(-1))


def clone_actions(
    policy: Policy, dataset: LabeledSteps, settings: CloningSettings, update_count: int, rng: np.random.Generator
) -> Policy:
    """Return `policy` after `update_count` gradient steps towards the actions of `dataset`, for every latent."""
    optimizer_state = _OPTIMIZER.init(policy.actor)
    for learning_rate in np.linspace(_LEARNING_RATE, 0, update_count, endpoint=False, dtype=np.float32):
        batch = dataset.sample(_BATCH_SIZE, rng)
        seed = rng.integers(2**32, dtype=np.uint32)
        policy, optimizer_state = _update_actor(
            policy, optimizer_state, batch, seed, learning_rate, settings.smoothing, settings.std
        )
    return policy


@jax.jit
def _update_actor(
    policy: Policy,
    optimizer_state: optax.OptState,
    batch: LabeledSteps,
    seed: np.uint32,
    learning_rate: float,
    smoothing: float,
    std: float,
) -> tuple[Policy, optax.OptState]:
    latent = policy.spec.latents.sample_for_training(make_prng_key(seed), (_BATCH_SIZE,))
    stacked_obs, context, mask, action = jax.tree.map(jnp.asarray, batch)

    def compute_loss(actor: Actor) -> Float[Array, ""]:
        distribution = policy.with_actor(actor).compute_stacked_distribution(stacked_obs, latent, context, mask)
        return compute_cloning_loss(distribution, action, smoothing, std)

    gradients = jax.grad(compute_loss)(policy.actor)
    actor, optimizer_state = _OPTIMIZER.step(policy.actor, optimizer_state, gradients, learning_rate)
    return policy.with_actor(actor), optimizer_state


@jax.jit
def _update_normalizer(policy: Policy, batch: LabeledSteps) -> Policy:
    valid = jnp.ones(len(batch.action), bool)
    normalizer = policy.spec.normalization.update(policy.normalizer, jnp.asarray(batch.stacked_obs), valid)
    return replace(policy, normalizer=normalizer)


def _run_dagger(trainer: Trainer, teacher: Callable[..., object], rng: np.random.Generator) -> Policy:
    """DAgger: in each round the clone acts, `teacher` labels the states, and the clone fits all labels so far."""
    settings = trainer.run_spec.config.cloning
    rollout_count = _count_rollouts(trainer, settings.steps, _LABELED_STEPS, _MAX_LABELED_FRACTION)
    rounds = np.array_split(np.arange(rollout_count), min(rollout_count, _MAX_ROUNDS))
    policy = trainer.policy
    parts = []
    for rollout_indices in rounds:
        for index in rollout_indices:
            seed = derive_seed(trainer.run_spec.config.seed, _TEACHER_SEED, int(index))
            trainer.rollout_state, rollout = trainer.collector.collect(trainer.rollout_state, policy, seed)
            steps = jax.device_get(rollout).flatten()
            if steps.valid.any():
                valid_steps = jax.tree.map(itemgetter(steps.valid), steps)
                parts.append(query_teacher(teacher, policy.spec, valid_steps))
                trainer.counters.steps += len(valid_steps.valid)
        if parts:
            dataset = jax.tree.map(lambda *fields: np.concatenate(fields), *parts)
            parts = [dataset]
            policy = _update_normalizer(policy, dataset.sample(_NORMALIZER_SAMPLE_SIZE, rng))
            policy = clone_actions(policy, dataset, settings, math.ceil(settings.updates / len(rounds)), rng)
            policy = jax.device_get(policy)
    return policy


def _train_critics(trainer: Trainer) -> None:
    """Run the learner's iterations, but discard the actor's updates: an untrained critic would destroy the clone."""
    config = trainer.run_spec.config
    iteration_count = _count_rollouts(trainer, config.cloning.critic_steps, _CRITIC_STEPS, _MAX_CRITIC_FRACTION)
    # Neither learner updates a network in its first iterations.
    iteration_count += trainer.learner.warmup_iterations if isinstance(trainer.learner, SAC) else 1
    actor = trainer.policy.actor
    initial_state = trainer.learner_state
    log_temperature = initial_state.log_temperature if isinstance(initial_state, SACState) else None
    with ThreadedExecutor(trainer) as executor:
        for _ in range(iteration_count):
            executor.run_iteration(0.0)
            state = trainer.learner_state
            if isinstance(state, SACState) and log_temperature is not None:
                state = state._replace(log_temperature=log_temperature)
            trainer.learner_state = state._replace(policy=state.policy.with_actor(actor))


def _count_rollouts(trainer: Trainer, step_count: int, default_step_count: int, max_fraction: float) -> int:
    """Return the number of rollouts in a phase of `step_count` agent steps, where 0 is automatic."""
    config = trainer.run_spec.config
    automatic_step_count = min(default_step_count, max_fraction * (config.steps or math.inf))
    rollout_size = config.learner_settings.rollout * trainer.setup.num_agent_slots
    return math.ceil((step_count or automatic_step_count) / rollout_size)


def _check_teacher(run_spec: RunSpec) -> None:
    config = run_spec.config
    teacher = run_spec.user_code.teacher
    if config.network.recurrent:
        raise InputError("teacher requires network.recurrent=false; got true. For memory, use `history`.")
    if config.teams:
        raise InputError("teacher cannot be combined with teams. Train one side with `agents` and `others`.")
    if teacher is None and config.get_code_reference("teacher"):
        raise InputError(f"This run stopped before it had cloned teacher={config.teacher}. Start a new run.")
    if not (str(config.teacher).lower().endswith(".npz") if teacher is None else callable(teacher)):
        raise InputError(
            f"teacher must be a function of an observation, file.py:name of one, or a .npz file; "
            f"got {config.teacher!r}. "
            "For a Stable-Baselines3 model, name its `predict`. To continue from a family, use start_from (--from)."
        )
