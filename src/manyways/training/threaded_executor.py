"""Runs one iteration at a time from Python, overlapping a learner's stages and the rollout on threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar, cast

import numpy as np
from jaxtyping import ArrayLike, Bool

from manyways.core.transition import Transition
from manyways.learners.base import TrainingProgress
from manyways.learners.metrics import Metrics
from manyways.learners.registry import LearnerState
from manyways.learners.stages import P, Stage
from manyways.training.self_play import GameTotals, add_opponents, split_rollout
from manyways.training.trainer import Trainer

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class _Placeholder:
    """Stands for a value that another thread is computing."""

    wait: Callable[[], object]


class ThreadScheduler:
    """Runs each stage as its own compiled program. See `learners.stages.Scheduler`."""

    def __init__(self, thread_pool: Executor) -> None:
        self._thread_pool = thread_pool

    def run(self, stage: Stage[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return stage.compiled(*map(self.wait, args), **{name: self.wait(value) for name, value in kwargs.items()})

    def run_async(self, stage: Stage[P, tuple[T, U]], /, *args: P.args, **kwargs: P.kwargs) -> tuple[T, U]:
        future = self._thread_pool.submit(lambda: self.run(stage, *args, **kwargs))
        return cast(T, _Placeholder(lambda: future.result()[0])), cast(U, _Placeholder(lambda: future.result()[1]))

    def wait(self, value: T) -> T:
        if isinstance(value, _Placeholder):
            return cast(T, value.wait())
        if isinstance(value, tuple) and any(isinstance(field, _Placeholder) for field in value):
            return type(value)(*map(self.wait, value))  # a named tuple: the learner state
        return value

    def run_if(
        self, condition: Bool[ArrayLike, ""], update: Callable[[T], tuple[T, Metrics]], state: T
    ) -> tuple[T, Metrics]:
        return update(state) if condition else (state, {})


class ThreadedExecutor:
    """Serves any learner on any environment.

    A stage may still be running when `run_iteration` returns. Its metrics are then reported one iteration late, and
    `trainer.learner_state` holds a placeholder until `synchronize` is called or the `with` block ends.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        # One thread for an off-policy update, and one for the stage that it starts with `run_async`.
        self._thread_pool = trainer.setup.devices.make_executor(2 if trainer.learner.is_off_policy else 1)
        self._scheduler = ThreadScheduler(self._thread_pool)
        self._late_metrics: Metrics = {}
        self._split_rollout = trainer.setup.devices.compile(partial(split_rollout, trainer.pool_layout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._thread_pool.shutdown()
        # After an error, the state is still needed for a checkpoint, but a failed stage must not hide that error.
        with suppress(Exception) if error_type else nullcontext():
            self.synchronize()

    def synchronize(self) -> None:
        self.trainer.learner_state = self._scheduler.wait(self.trainer.learner_state)

    def run_chunk(self, progress_fractions: Sequence[float]) -> list[list[dict[str, float]]]:
        """`run_iteration` with the signature of `FusedExecutor.run_chunk`: one trainer, one iteration."""
        (progress_fraction,) = progress_fractions
        return [[self.run_iteration(progress_fraction)]]

    def run_iteration(self, progress_fraction: float) -> dict[str, float]:
        """Collect one rollout, update the learner, and return the metrics."""
        trainer = self.trainer
        trainer.begin_iteration()
        progress = TrainingProgress(
            iteration=np.array(trainer.counters.iteration, np.int32), fraction=np.array(progress_fraction, np.float32)
        )
        rollout_seed, update_seed = trainer.derive_iteration_seeds(trainer.counters.iteration)
        game_totals: GameTotals | None = None

        def collect() -> Transition:
            nonlocal game_totals
            policy = trainer.learner.get_behavior_policy(trainer.learner_state, progress)
            policy = add_opponents(trainer.pool_layout, policy, trainer.opponents)
            shares = trainer.learner.method.get_positive_shares(trainer.learner_state.method_state)
            trainer.rollout_state, rollout = trainer.collector.collect(
                trainer.rollout_state, policy, rollout_seed, shares
            )
            if trainer.pool_layout:
                rollout, game_totals = self._split_rollout(rollout)
            return rollout

        def update(rollout: Transition) -> tuple[LearnerState, Metrics]:
            return trainer.learner.update(trainer.learner_state, rollout, update_seed, progress, self._scheduler)

        if trainer.learner.is_off_policy and isinstance(self._thread_pool, ThreadPoolExecutor):
            trainer.learner_state, metrics = self._update_while_collecting(update, collect)
        else:
            trainer.learner_state, metrics = update(collect())
        return trainer.finish_iteration(self._replace_late_metrics(metrics), game_totals)

    def _update_while_collecting(self, update: Callable[[Transition], T], collect: Callable[[], Transition]) -> T:
        """Environments are stepped on the calling thread, since they may not be thread-safe."""
        rollout: Future[Transition] = Future()
        result = self._thread_pool.submit(update, cast(Transition, _Placeholder(rollout.result)))
        try:
            rollout.set_result(collect())
        finally:
            rollout.cancel()  # if `collect` raised, this releases the thread that waits for it
        return result.result()

    def _replace_late_metrics(self, metrics: Metrics) -> Metrics:
        """Replace each metric that is a placeholder with its value in the previous iteration, or 0 in the first."""
        previous = self._late_metrics
        self._late_metrics = {name: value for name, value in metrics.items() if isinstance(value, _Placeholder)}
        return {**metrics, **{name: self._scheduler.wait(previous.get(name, 0.0)) for name in self._late_metrics}}
