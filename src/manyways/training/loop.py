"""The training loop: run iterations until the budget is spent, calling callbacks and saving checkpoints."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from manyways.config.schema import Config
from manyways.core.errors import EnvError
from manyways.numerics.devices import is_cpu_backend
from manyways.storage.locks import hide_held_locks
from manyways.training.callbacks import Callback, MetricsRow, TrainingUpdate
from manyways.training.fused_executor import FusedExecutor, can_fuse
from manyways.training.run_saver import RunSaver
from manyways.training.signals import defer_stop_signals
from manyways.training.threaded_executor import ThreadedExecutor
from manyways.training.trainer import Counters, Trainer

LOG_INTERVAL_SECONDS = 1.0
_SUMMED_METRICS = ("steps", "episodes", "return_sum", "length_sum")

Executor = ThreadedExecutor | FusedExecutor


class TrainingRun:
    """A trainer with its saver and its callbacks, and the times at which it last logged and saved."""

    def __init__(self, saver: RunSaver, callbacks: Sequence[Callback]) -> None:
        self.saver = saver
        self.trainer = saver.trainer
        self.callbacks = list(callbacks)
        self.is_stopped = False  # by a callback
        self._initial_seconds = self.trainer.counters.seconds  # nonzero in a resumed run
        self._last_log_seconds = self._initial_seconds
        self._last_checkpoint_seconds = self._initial_seconds
        self._unlogged_metrics: list[Mapping[str, float]] = []

    @property
    def progress(self) -> float:
        """The fraction of the budget that is spent, or 1 once a callback has stopped the run."""
        return 1 if self.is_stopped else compute_progress(self.trainer.run_spec.config, self.trainer.counters)

    @property
    def team(self) -> str | None:
        config = self.trainer.run_spec.config
        return next((name for name, pattern in config.teams.items() if pattern == config.agents), None)

    def log_and_checkpoint(
        self, metrics: Sequence[Mapping[str, float]], executor: Executor, start_time: float, is_interrupted: bool
    ) -> None:
        """Take the `metrics` of some iterations, then call the callbacks and save a checkpoint if these are due."""
        counters = self.trainer.counters
        counters.seconds = self._get_seconds(start_time)
        self._unlogged_metrics += metrics
        if is_interrupted or self.progress >= 1 or counters.seconds - self._last_log_seconds >= LOG_INTERVAL_SECONDS:
            self._call_callbacks()
        checkpoint_interval = self.trainer.run_spec.config.checkpoint_seconds
        is_checkpoint_due = counters.seconds - self._last_checkpoint_seconds >= checkpoint_interval
        if self.progress >= 1 or is_checkpoint_due:
            executor.synchronize()
            self.saver.save()
            self._last_checkpoint_seconds = self._get_seconds(start_time)

    def _get_seconds(self, start_time: float) -> float:
        return self._initial_seconds + time.perf_counter() - start_time

    def _call_callbacks(self) -> None:
        counters = self.trainer.counters
        elapsed_seconds = counters.seconds - self._last_log_seconds
        row = _build_metrics_row(self._unlogged_metrics, counters, elapsed_seconds, self.progress)
        self._unlogged_metrics = []
        self._last_log_seconds = counters.seconds
        counters.log_rows += 1
        update = TrainingUpdate(row, self.saver.snapshot_family(), self.team)
        with hide_held_locks():
            for callback in self.callbacks:
                callback(update)
        self.is_stopped = update.stop_requested


def run_training_loop(runs: Sequence[TrainingRun]) -> None:
    """Train `runs`, which must differ only in their seeds, until each has spent its budget or has been stopped.

    SIGINT and SIGTERM raise KeyboardInterrupt at the end of an iteration, where a checkpoint resumes exactly.
    """
    start_time = time.perf_counter()
    with make_executor([run.trainer for run in runs]) as executor, defer_stop_signals() as stop_signal:
        while any(run.progress < 1 for run in runs):
            _advance_runs(runs, executor, start_time, stop_signal)
            if stop_signal.is_set():
                raise KeyboardInterrupt


def run_alternating_loop(runs: Sequence[TrainingRun], after_iteration: Callable[[TrainingRun], object]) -> None:
    """Like `run_training_loop` for unlike runs: the one that is furthest behind trains next. Stopping one stops all."""
    start_time = time.perf_counter()
    with ExitStack() as stack:
        executors = {run: make_executor([run.trainer]) for run in runs}
        for executor in executors.values():
            stack.enter_context(executor)
        stop_signal = stack.enter_context(defer_stop_signals())
        while any(run.progress < 1 for run in runs) and not any(run.is_stopped for run in runs):
            next_run = min(runs, key=lambda run: run.progress)
            _advance_runs([next_run], executors[next_run], start_time, stop_signal)
            after_iteration(next_run)
            # A run without an iteration has no checkpoint, and the others could not be resumed without it.
            if stop_signal.is_set() and all(run.trainer.counters.iteration for run in runs):
                raise KeyboardInterrupt


def _advance_runs(
    runs: Sequence[TrainingRun], executor: Executor, start_time: float, stop_signal: threading.Event
) -> None:
    try:
        metrics_by_run = executor.run_chunk([run.progress for run in runs])
    except EnvError as error:
        # Ctrl-C reaches the whole process group, so it also ends the processes of a user's environment.
        if stop_signal.is_set():
            raise KeyboardInterrupt from error
        raise
    for run, metrics in zip(runs, metrics_by_run, strict=True):
        if metrics:
            run.log_and_checkpoint(metrics, executor, start_time, stop_signal.is_set())


def make_executor(trainers: Sequence[Trainer]) -> Executor:
    # On a CPU, separate calls are faster for one seed, because the critic trains on another core.
    if len(trainers) > 1 or (can_fuse(trainers[0].run_spec) and not is_cpu_backend()):
        return FusedExecutor(trainers)
    return ThreadedExecutor(trainers[0])


def compute_progress(config: Config, counters: Counters) -> float:
    """Return the larger of the fractions of `config.steps` and `config.minutes` that are spent."""
    step_fraction = 0 if config.steps is None else counters.steps / config.steps
    time_fraction = 0 if config.minutes is None else counters.seconds / (60 * config.minutes)
    return max(step_fraction, time_fraction)


def _build_metrics_row(
    iteration_metrics: Sequence[Mapping[str, float]], counters: Counters, elapsed_seconds: float, progress: float
) -> MetricsRow:
    """Average the episodes of all the iterations, and take every other metric from the last one."""
    totals = {name: sum(metrics[name] for metrics in iteration_metrics) for name in _SUMMED_METRICS}
    num_episodes = int(totals["episodes"])
    return {
        "steps": counters.steps,
        "seconds": round(counters.seconds, 3),
        "steps_per_second": round(totals["steps"] / elapsed_seconds),
        "episodes": num_episodes,
        "return": totals["return_sum"] / num_episodes if num_episodes else None,
        "length": totals["length_sum"] / num_episodes if num_episodes else None,
        **{name: value for name, value in iteration_metrics[-1].items() if name not in _SUMMED_METRICS},
        "progress": min(progress, 1),
    }
