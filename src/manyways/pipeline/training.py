"""The training pipeline: train, save the family, select its members, write the report."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from manyways.config.schema import Config
from manyways.core.errors import InputError
from manyways.evaluation.cross_play import update_cross_play
from manyways.evaluation.selection import select_after_training
from manyways.pipeline.recovery import TrainingInterrupted, save_runs_on_failure
from manyways.pipeline.reporting import report_after_training
from manyways.pipeline.run_setup import TrainingJob, open_training_run
from manyways.policy.family import Family
from manyways.training.callbacks import Callback, MetricsRow, TrainingUpdate
from manyways.training.fallback import save_final_family
from manyways.training.fused_executor import check_can_train_together
from manyways.training.loggers import StatusCallback, open_progress_displays
from manyways.training.loop import TrainingRun, run_training_loop
from manyways.training.signals import interrupt_on_sigterm

__all__ = [
    "Callback",
    "Progress",
    "TrainingInterrupted",
    "TrainingJob",
    "TrainingUpdate",
    "add_progress_callbacks",
    "check_can_train_together",
    "finish_run",
    "run_training_jobs",
]

Progress = bool | Callable[[MetricsRow], object]
_SELECTION_TIME_FRACTION = 0.15  # of `minutes`
_MIN_SELECTION_SECONDS = 6.0


def run_training_jobs(
    jobs: Sequence[TrainingJob], progress: Progress = False, callback: Callback | None = None
) -> list[Family]:
    """Run `jobs`, which must differ only in their seeds, and return their families.

    Args:
        jobs: several jobs train together, as one compiled program.
        progress: True to show progress on stderr, or a function that receives each row of metrics.
        callback: a function that receives a `TrainingUpdate` for each row of metrics.
    """
    with interrupt_on_sigterm(), ExitStack() as stack:
        runs = [stack.enter_context(open_training_run(job)) for job in jobs]
        show_status = add_progress_callbacks(stack, {"": runs}, progress, callback)[""]
        with save_runs_on_failure(runs):
            run_training_loop(runs)
            return [finish_run(run, show_status) for run in runs]


def add_progress_callbacks(
    stack: ExitStack, groups: Mapping[str, Sequence[TrainingRun]], progress: Progress, callback: Callback | None
) -> dict[str, StatusCallback | None]:
    """Add `progress` and `callback` to every run, and return the status callback of each labeled group's display."""
    if callback is not None and not callable(callback):
        raise InputError(f"Invalid argument callback: expected a function of a TrainingUpdate; got {callback!r:.80}.")
    displays = {}
    if progress and not callable(progress):
        run_specs = {label: runs[0].trainer.run_spec for label, runs in groups.items()}
        displays = stack.enter_context(open_progress_displays(run_specs))
    for label, runs in groups.items():
        for run in runs:
            if callable(progress):
                run.callbacks.append(lambda update: progress(update.metrics))
            elif displays:
                run.callbacks.append(displays[label].show_update)
            if callback is not None:
                run.callbacks.append(callback)
    return {label: displays[label].show_status if displays else None for label in groups}


def compute_selection_time_limit(config: Config, training_seconds: float) -> float | None:
    """Return the seconds of `config.minutes` that training left, plus selection's share, or None without `minutes`."""
    if config.minutes is None:
        return None
    total_seconds = 60 * config.minutes
    share_seconds = max(_SELECTION_TIME_FRACTION * total_seconds, _MIN_SELECTION_SECONDS)
    return max(total_seconds - training_seconds, 0) + share_seconds


def finish_run(run: TrainingRun, show_status: StatusCallback | None) -> Family:
    """Save the trained family, select its members and write its report."""
    trainer = run.trainer
    config = trainer.run_spec.config
    run_directory = run.saver.run_directory
    family = save_final_family(run.saver)
    trainer.evaluator.set_policies(family.policy)
    # A resumed run that had nothing left to train keeps its selection.
    if config.offer and "learned" not in family.summary:
        time_limit = compute_selection_time_limit(config, trainer.counters.seconds)
        episode_log = trainer.run_spec.method.get_episode_log(trainer.learner_state.method_state)
        select_after_training(family, trainer.evaluator, show_status, time_limit, episode_log).apply_to(family)
        update_cross_play(family, trainer.evaluator)
    if run_directory:
        run.saver.save_members()
        report_after_training(family, trainer.evaluator, run_directory, show_status)
        run_directory.mark_finished()
    return family
