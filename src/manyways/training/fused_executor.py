"""Runs a chunk of iterations as one compiled program, for one seed or several.

A GPU finishes a small iteration sooner than Python can start the next, and one small run leaves most of it idle.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from manyways.builders.run_spec import RunSpec
from manyways.core.errors import InputError
from manyways.core.latents import PositiveShares
from manyways.core.transition import BehaviorPolicy
from manyways.learners.base import TrainingProgress
from manyways.learners.metrics import Metrics
from manyways.learners.registry import LearnerState
from manyways.learners.replay_buffer import ReplayBuffer
from manyways.numerics.array_types import AnyArray
from manyways.policy.policy import Policy
from manyways.rollout.jax_collector import JaxCollector
from manyways.rollout.state import RolloutState
from manyways.training.self_play import GameTotals, add_opponents, split_rollout
from manyways.training.snapshot_pool import SNAPSHOT_INTERVAL
from manyways.training.trainer import FIRST_BASELINE_INTERVAL, Trainer

_TARGET_STEPS_PER_CHUNK = 2**18
_MAX_STEPS_PER_CHUNK = 2**30  # fits in int32


class ChunkRequest(NamedTuple):
    """One seed's chunk. It ends after `max_iterations` or `max_steps`, whichever comes first."""

    first_iteration: Int[ArrayLike, ""]
    max_iterations: Int[ArrayLike, ""]
    max_steps: Int[ArrayLike, ""]
    seeds: UInt32[AnyArray, "iterations 2"]  # of each rollout and each update
    initial_progress: Float[ArrayLike, ""]
    progress_per_step: Float[ArrayLike, ""]
    opponents: Policy | None  # `Trainer.opponents`


class ChunkState(NamedTuple):
    learner_state: LearnerState
    rollout_state: RolloutState
    num_iterations: Int[Array, ""]
    num_steps: Int[Array, ""]
    metrics: Float[Array, "iterations columns"]
    game_totals: Float[Array, "iterations opponents 4"] | None
    has_non_finite_rollout: Bool[Array, ""]
    last_rollout_inputs: tuple[RolloutState, BehaviorPolicy, PositiveShares]  # to repeat a non-finite rollout


_ChunkInputs = tuple[LearnerState, RolloutState, ChunkRequest]


def can_fuse(run_spec: RunSpec) -> bool:
    return run_spec.task.env_factory.is_jittable and run_spec.config.devices == 1


def check_can_train_together(run_spec: RunSpec) -> None:
    if not can_fuse(run_spec):
        kind = "JAX" if run_spec.task.env_factory.is_jittable else "Python"
        raise InputError(
            f"together=true requires a JAX environment and devices=1, but {run_spec.task.name} is a {kind} "
            f"environment with devices={run_spec.config.devices}. Remove `together`."
        )


class FusedExecutor:
    """Serves any learner on a JAX environment. `trainers` must differ only in their seeds."""

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        first = trainers[0]
        check_can_train_together(first.run_spec)
        assert isinstance(first.collector, JaxCollector)
        self.trainers = trainers
        self.learner = first.learner
        self.collector = first.collector
        self.pool_layout = first.pool_layout
        steps_per_iteration = first.setup.num_agent_slots * self.learner.settings.rollout
        target_iterations = max(_TARGET_STEPS_PER_CHUNK // steps_per_iteration, 1)
        # A power of two, so that the random baseline and a snapshot are always due between two chunks.
        self.chunk_iterations = min(
            2 ** (target_iterations.bit_length() - 1), FIRST_BASELINE_INTERVAL, SNAPSHOT_INTERVAL
        )
        self._compiled_chunks = first.setup.devices.compile(self._run_all_chunks, donate_argnums=1)
        self._jitted_iteration = jax.jit(self._run_iteration)
        self._metric_names: list[str] = []  # set during tracing

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def synchronize(self) -> None:
        """Each trainer's state is already complete after `run_chunk`."""

    def run_chunk(self, progress_fractions: Sequence[float]) -> list[list[dict[str, float]]]:
        """Return the metrics of each iteration of each trainer. A trainer whose fraction is 1 runs no iterations."""
        inputs = []
        replays = []
        for trainer, progress_fraction in zip(self.trainers, progress_fractions, strict=True):
            if progress_fraction < 1:
                trainer.begin_iteration()
            learner_state, replay = self.learner.detach_replay(trainer.learner_state)
            inputs.append((learner_state, trainer.rollout_state, self._build_request(trainer, progress_fraction)))
            replays.append(replay)
        if replays[0] is None:
            chunks = self._compiled_chunks(inputs, None)
        else:
            # Under vmap, a while loop copies its whole carry in every iteration, so these seeds run one at a time.
            chunks = [self._compiled_chunks([one], replay)[0] for one, replay in zip(inputs, replays, strict=True)]
        return [self._finish_chunk(trainer, chunk) for trainer, chunk in zip(self.trainers, chunks, strict=True)]

    def _build_request(self, trainer: Trainer, progress_fraction: float) -> ChunkRequest:
        first_iteration = trainer.counters.iteration
        total_steps = trainer.run_spec.config.steps
        max_iterations = self.chunk_iterations - first_iteration % self.chunk_iterations
        remaining_steps = _MAX_STEPS_PER_CHUNK if total_steps is None else total_steps - trainer.counters.steps
        iterations = range(first_iteration, first_iteration + self.chunk_iterations)
        return ChunkRequest(
            first_iteration=np.int32(first_iteration),
            max_iterations=np.int32(max_iterations if progress_fraction < 1 else 0),
            max_steps=np.int32(min(remaining_steps, _MAX_STEPS_PER_CHUNK)),
            seeds=np.array([trainer.derive_iteration_seeds(iteration) for iteration in iterations]),
            initial_progress=np.float32(progress_fraction),
            progress_per_step=np.float32(0 if total_steps is None else 1 / total_steps),
            opponents=trainer.opponents,
        )

    def _finish_chunk(self, trainer: Trainer, chunk: ChunkState) -> list[dict[str, float]]:
        num_iterations = int(chunk.num_iterations)
        if chunk.has_non_finite_rollout:
            # `collect` raises the error that names the value and the step.
            rollout_seed, _ = trainer.derive_iteration_seeds(trainer.counters.iteration + num_iterations - 1)
            rollout_state, policy, shares = chunk.last_rollout_inputs
            self.collector.collect(rollout_state, policy, rollout_seed, shares)
        trainer.learner_state = chunk.learner_state
        trainer.rollout_state = chunk.rollout_state
        rows = np.asarray(chunk.metrics)[:num_iterations].tolist()
        game_totals = [None] * num_iterations if chunk.game_totals is None else np.asarray(chunk.game_totals)
        return [
            trainer.finish_iteration(dict(zip(self._metric_names, row, strict=True)), game_totals[index])
            for index, row in enumerate(rows)
        ]

    def _run_all_chunks(self, inputs: list[_ChunkInputs], replay: ReplayBuffer | None) -> list[ChunkState]:
        if len(inputs) == 1:
            learner_state, rollout_state, request = inputs[0]
            return [self._run_one_chunk(self.learner.attach_replay(learner_state, replay), rollout_state, request)]
        stacked_inputs = jax.tree.map(lambda *leaves: jnp.stack(leaves), *inputs)
        stacked_chunks = jax.vmap(self._run_one_chunk)(*stacked_inputs)
        return [jax.tree.map(itemgetter(index), stacked_chunks) for index in range(len(inputs))]

    def _run_one_chunk(
        self, learner_state: LearnerState, rollout_state: RolloutState, request: ChunkRequest
    ) -> ChunkState:
        def get_progress(num_iterations: Int[Array, ""], num_steps: Int[Array, ""]) -> TrainingProgress:
            fraction = jnp.minimum(request.initial_progress + num_steps * request.progress_per_step, 1)
            return TrainingProgress(request.first_iteration + num_iterations, fraction)

        def should_continue(chunk: ChunkState) -> Bool[Array, ""]:
            within_budget = (chunk.num_iterations < request.max_iterations) & (chunk.num_steps < request.max_steps)
            return within_budget & ~chunk.has_non_finite_rollout

        def advance(chunk: ChunkState) -> ChunkState:
            progress = get_progress(chunk.num_iterations, chunk.num_steps)
            learner_state, rollout_state, metrics, game_totals, has_non_finite_rollout = self._jitted_iteration(
                chunk.learner_state,
                chunk.rollout_state,
                request.seeds[chunk.num_iterations],
                progress,
                request.opponents,
            )
            row = jnp.array([metrics[name] for name in self._metric_names], jnp.float32)
            return ChunkState(
                learner_state=learner_state,
                rollout_state=rollout_state,
                num_iterations=chunk.num_iterations + 1,
                num_steps=chunk.num_steps + metrics["steps"],
                metrics=chunk.metrics.at[chunk.num_iterations].set(row),
                game_totals=jax.tree.map(
                    lambda rows, new_row: rows.at[chunk.num_iterations].set(new_row), chunk.game_totals, game_totals
                ),
                has_non_finite_rollout=has_non_finite_rollout,
                last_rollout_inputs=(
                    chunk.rollout_state,
                    self._get_policy(chunk.learner_state, progress, request.opponents),
                    self.learner.method.get_positive_shares(chunk.learner_state.method_state),
                ),
            )

        zero = jnp.int32(0)
        progress = get_progress(zero, zero)
        _, _, metric_shapes, totals_shape, _ = self._jitted_iteration.eval_shape(
            learner_state, rollout_state, request.seeds[0], progress, request.opponents
        )
        self._metric_names = list(metric_shapes)
        initial_chunk = ChunkState(
            learner_state=learner_state,
            rollout_state=rollout_state,
            num_iterations=zero,
            num_steps=zero,
            metrics=jnp.zeros((self.chunk_iterations, len(self._metric_names))),
            game_totals=jax.tree.map(lambda totals: jnp.zeros((self.chunk_iterations, *totals.shape)), totals_shape),
            has_non_finite_rollout=jnp.bool_(False),
            last_rollout_inputs=(
                rollout_state,
                self._get_policy(learner_state, progress, request.opponents),
                self.learner.method.get_positive_shares(learner_state.method_state),
            ),
        )
        return jax.lax.while_loop(should_continue, advance, initial_chunk)

    def _get_policy(
        self, learner_state: LearnerState, progress: TrainingProgress, opponents: Policy | None
    ) -> BehaviorPolicy:
        return add_opponents(self.pool_layout, self.learner.get_behavior_policy(learner_state, progress), opponents)

    def _run_iteration(
        self,
        learner_state: LearnerState,
        rollout_state: RolloutState,
        seeds: UInt32[Array, "2"],
        progress: TrainingProgress,
        opponents: Policy | None,
    ) -> tuple[LearnerState, RolloutState, Metrics, GameTotals | None, Bool[Array, ""]]:
        rollout_seed, update_seed = seeds
        policy = self._get_policy(learner_state, progress, opponents)
        shares = self.learner.method.get_positive_shares(learner_state.method_state)
        rollout_state, rollout, non_finite_flags = self.collector.rollout(rollout_state, policy, rollout_seed, shares)
        rollout, game_totals = split_rollout(self.pool_layout, rollout)
        learner_state, metrics = self.learner.update(learner_state, rollout, update_seed, progress)
        return learner_state, rollout_state, metrics, game_totals, non_finite_flags.any()
