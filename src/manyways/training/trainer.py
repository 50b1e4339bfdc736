"""The state of one training run: a learner, a rollout collector, and everything that an iteration changes."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import numpy as np

from manyways.builders.run_spec import RunSpec
from manyways.builders.self_play import build_pool_layout
from manyways.core.errors import InputError
from manyways.core.method import Setup, TrainingStatistics
from manyways.core.transition import PolicyAssignment, Transition
from manyways.evaluation.evaluator import Evaluator
from manyways.learners.metrics import Metrics, drop_undefined_metrics
from manyways.learners.registry import LEARNERS, LearnerState
from manyways.learners.replay_buffer import count_bytes
from manyways.numerics.devices import Devices
from manyways.numerics.seeding import derive_seed
from manyways.policy.policy import Policy, PolicySpec
from manyways.rollout.collector import make_collector
from manyways.rollout.memory import check_peak_memory
from manyways.rollout.shapes import get_rollout_shapes
from manyways.rollout.state import RolloutState
from manyways.training.best_weights import BestWeights, can_fall_back
from manyways.training.self_play import GameTotals, SelfPlay, split_rollout
from manyways.training.snapshot_pool import SnapshotPool
from manyways.training.warm_start import inherit_policy

MAX_ROLLOUT_BYTES = 16 * 2**30
FIRST_BASELINE_INTERVAL = 16  # iterations; it doubles after each measurement
_MAX_EVALUATION_ENVS = 256
_EPISODES_PER_RUNNING_MEAN = 20
# On a Python environment, the random baseline gets a number of episodes in proportion to the training budget.
_MIN_BASELINE_EPISODES = 4
_STEPS_PER_BASELINE_EPISODE = 4000
_BASELINE_EPISODES_PER_MINUTE = 8
# Each use of randomness has its own branch of the run's seed.
_WEIGHTS_SEED, _RESET_SEED, _ROLLOUT_SEED, _UPDATE_SEED, _BASELINE_SEED = range(5)
_OPPONENT_SEED = 6  # a warm start uses 5, a teacher 7, and the fallback 8


class DivergenceError(InputError):
    """An update gave a non-finite value, so the learner's state must not replace a checkpoint."""


@dataclass
class Counters:
    iteration: int = 0
    steps: int = 0
    seconds: float = 0.0
    log_rows: int = 0
    episode_length: float = 0.0  # running mean; 0 until an episode has ended
    episode_return: float = 0.0  # running mean


class Trainer:
    """An executor advances `learner_state` and `rollout_state`, between `begin_iteration` and `finish_iteration`."""

    def __init__(self, run_spec: RunSpec) -> None:
        config = run_spec.config
        task = run_spec.task
        settings = config.learner_settings
        check_peak_memory(task, config.history, settings.envs * settings.rollout, config.network.width, config.learner)
        self.run_spec = run_spec
        self.counters = Counters()

        rng = np.random.default_rng(derive_seed(config.seed, _WEIGHTS_SEED))
        policy = _build_initial_policy(run_spec, rng)
        latents = policy.spec.latents
        self.pool_layout = layout = build_pool_layout(config, task)
        self.self_play = SelfPlay(layout, config.self_play.pool) if layout else None
        self.pool: SnapshotPool | None = None
        if layout or (config.teams and config.self_play.pool):  # a team's snapshots play against the other teams
            self.set_pool(SnapshotPool.initialize(policy, config.self_play.pool))
        self.setup = Setup(
            latents=latents,
            features=len(task.features),
            contexts=policy.spec.context_ranges,
            floor=0.0 if latents.anchor is None else config.quality or 0.0,
            num_agent_slots=len(layout.trained_slots) if layout else settings.envs * task.spec.agents,
            devices=Devices(config.devices),
            feature_aggregations=tuple(feature.aggregation for feature in task.features),
            is_off_policy=LEARNERS[config.learner].is_off_policy,
        )
        rollout_shapes = get_rollout_shapes(task, policy, settings.rollout, settings.envs)
        _check_rollout_size(rollout_shapes, config.learner)
        if layout:
            rollout_shapes, _ = jax.eval_shape(partial(split_rollout, layout), rollout_shapes)
        from_trained_policy = run_spec.start_family is not None or config.teacher is not None
        self.learner = LEARNERS[config.learner](settings, run_spec.method, self.setup, from_trained_policy)
        self.learner_state: LearnerState = self.learner.init(policy, rng, rollout_shapes)
        self.best_weights = BestWeights.initialize(policy) if can_fall_back(run_spec, self.setup) else None
        self._with_random_baseline = jax.jit(TrainingStatistics.with_random_baseline, static_argnums=3)

        self.collector = make_collector(task, settings.envs, settings.rollout, latents, self.setup.devices)
        try:
            self.rollout_state = self.start_episodes()
        except BaseException:
            self.close()
            raise

    @property
    def policy(self) -> Policy:
        """The current policy, on the host."""
        return jax.device_get(self.learner_state.policy)

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.run_spec.task, self.policy, max_num_envs=_MAX_EVALUATION_ENVS)

    def estimate_episode_length(self) -> float:
        task = self.run_spec.task
        finished_length = self.counters.episode_length or task.spec.max_steps or 0
        if task.env_factory.is_jittable:
            return finished_length
        # Early in a run only the short episodes have finished, so unfinished ones count too.
        slots = self.rollout_state.slots
        return max(finished_length, float(slots.episode_step.sum() / max(slots.view.alive.sum(), 1)))

    def derive_iteration_seeds(self, iteration: int) -> tuple[np.uint32, np.uint32]:
        """Return the seeds of the iteration's rollout and of its update."""
        seed = self.run_spec.config.seed
        return derive_seed(seed, _ROLLOUT_SEED, iteration), derive_seed(seed, _UPDATE_SEED, iteration)

    def start_episodes(self) -> RolloutState:
        """Reset every environment instance, and return the new rollout state."""
        task = self.run_spec.task
        num_envs = self.collector.num_envs
        rng = np.random.default_rng(derive_seed(self.run_spec.config.seed, _RESET_SEED, self.counters.iteration))
        seeds = rng.integers(2**32, size=num_envs, dtype=np.uint32)
        contexts = task.scale_uniform_to_contexts(rng.random((num_envs, len(task.ranges)), np.float32))
        latents_per_env = task.spec.latents_per_env
        latents = self.setup.latents.sample(num_envs * latents_per_env, rng).reshape(num_envs, latents_per_env, -1)
        assignment = PolicyAssignment.from_latents(latents.repeat(task.spec.agents // latents_per_env, axis=1))
        if self.pool_layout:
            assignment = assignment._replace(policy_index=self.pool_layout.policy_index)
        return self.collector.start(self.learner_state.policy, seeds, contexts, assignment, np.ones(num_envs, bool))

    def begin_iteration(self) -> None:
        """If they are due, take a snapshot and measure the random policy's return, the zero of the quality scale."""
        self._take_snapshot_if_due()
        if self.best_weights:
            self.best_weights = self.best_weights.start_window_if_due(
                self.learner_state.policy, self.counters.steps, self.setup.num_agent_slots
            )
        task = self.run_spec.task
        iteration = self.counters.iteration
        # Among other agents that return changes as they learn, so it is measured again at iterations 16, 32, 64, ...
        is_interval_end = iteration >= FIRST_BASELINE_INTERVAL and iteration.bit_count() == 1
        has_learning_agents = task.spec.agents > 1 or self.run_spec.config.teams
        is_due = iteration == 0 or (has_learning_agents and is_interval_end)
        if not is_due or self.setup.latents.anchor is None:
            return
        self._measure_random_baseline()
        if task.fixed_num_envs is not None:
            # A user-supplied vector environment is shared with the evaluator, so reset it before training continues.
            self.rollout_state = self.start_episodes()

    def finish_iteration(self, device_metrics: Metrics, game_totals: GameTotals | None = None) -> dict[str, float]:
        """Check an iteration's metrics, add them to the counters, and return them as floats."""
        counters = self.counters
        metrics = {name: float(value) for name, value in jax.device_get(device_metrics).items()}
        if non_finite := [name for name, value in metrics.items() if not math.isfinite(value)]:
            raise DivergenceError(
                f"Training diverged after {counters.steps:,} steps: {non_finite[0]} is not finite. "
                f"Try a lower {self.learner.name}.learning_rate."
            )
        counters.iteration += 1
        counters.steps += int(metrics["steps"])
        if num_episodes := metrics["episodes"]:
            weight = min(num_episodes / _EPISODES_PER_RUNNING_MEAN, 1) if counters.episode_length else 1
            counters.episode_length += weight * (metrics["length_sum"] / num_episodes - counters.episode_length)
            counters.episode_return += weight * (metrics["return_sum"] / num_episodes - counters.episode_return)
        if self.best_weights:
            self.best_weights = self.best_weights.add_iteration(metrics, self.setup.num_agent_slots)
        if self.self_play and self.pool and game_totals is not None:
            metrics |= self.self_play.record_games(game_totals, self.pool)
        return drop_undefined_metrics(metrics)

    @property
    def opponents(self) -> Policy | None:
        """The snapshots that play in this iteration, stacked, or None if the run has none."""
        return self.self_play.opponents if self.self_play else None

    def set_pool(self, pool: SnapshotPool) -> None:
        """Replace the pool, and choose opponents from it. They depend only on the pool and the run's seed."""
        self.pool = pool
        if self.self_play:
            seed = derive_seed(self.run_spec.config.seed, _OPPONENT_SEED, int(pool.iterations.max()))
            self.self_play.choose_opponents(pool, seed)

    def close(self) -> None:
        self.collector.close()
        if "evaluator" in vars(self):  # set by cached_property
            self.evaluator.close()

    def _take_snapshot_if_due(self) -> None:
        iteration = self.counters.iteration
        if self.pool is None or not self.pool.is_snapshot_due(iteration):
            return
        index = self.pool.find_free_index(iteration)
        self.set_pool(self.pool.replace_entry(index, self.policy, iteration))
        if self.self_play:
            self.self_play.results = self.self_play.results.add_snapshot(index)

    def _measure_random_baseline(self) -> None:
        num_episodes = self.get_baseline_episode_count()
        seed = (self.run_spec.config.seed, _BASELINE_SEED, self.counters.iteration)
        self.evaluator.set_policies(self.policy)
        returns = self.evaluator.evaluate_random_policy(num_episodes, seed).returns
        if self.self_play:
            # Training returns include easier games. With the same offset here, the anchor's gain over the random policy
            # is its gain among the current latents, which is the unit of quality in member selection.
            returns = returns + self.self_play.results.compute_return_offset()
        contexts = self.evaluator.sample_contexts(num_episodes, seed)[:, self.run_spec.task.visible_columns]
        statistics = self._with_random_baseline(self.learner_state.statistics, returns, contexts, self.setup)
        self.learner_state = self.learner_state._replace(statistics=statistics)

    def get_baseline_episode_count(self) -> int:
        config = self.run_spec.config
        count: float = self.evaluator.batch_size
        if self.run_spec.task.env_factory.is_jittable:
            return int(count)
        # On a slow environment a full batch of episodes could take longer than a short run.
        if config.steps is not None:
            count = min(count, config.steps / _STEPS_PER_BASELINE_EPISODE)
        if config.minutes is not None:
            count = min(count, config.minutes * _BASELINE_EPISODES_PER_MINUTE)
        return max(int(count), _MIN_BASELINE_EPISODES)


def _build_initial_policy(run_spec: RunSpec, rng: np.random.Generator) -> Policy:
    config = run_spec.config
    task = run_spec.task
    spec = PolicySpec(
        obs=task.obs,
        actions=task.actions,
        latents=run_spec.method.latents(config.members or 0, config.network.latent_size, config.quality is not None),
        network=config.network,
        contexts=tuple((name, task.ranges[name]) for name in task.visible),
        masked=task.spec.masked,
        squash=LEARNERS[config.learner].squashes_actions,
        history=config.history,
    )
    spec = spec.with_critic_inputs(config.critic_only_keys, {name: task.ranges[name] for name in task.critic_contexts})
    if run_spec.start_family is None:
        return Policy.initialize(spec, rng)
    return inherit_policy(run_spec.start_family, spec)


def _check_rollout_size(rollout_shapes: Transition, learner_name: str) -> None:
    num_bytes = count_bytes(rollout_shapes)
    if num_bytes > MAX_ROLLOUT_BYTES:
        raise InputError(
            f"One rollout would take {num_bytes / 2**30:.0f} GB, which exceeds the limit of "
            f"{MAX_ROLLOUT_BYTES // 2**30} GB. Lower {learner_name}.envs or {learner_name}.rollout."
        )
