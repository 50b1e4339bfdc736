"""Opening a training run: lock its directory, then restore its checkpoint or write its first files."""

import copy
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

from manyways.builders.run_spec import RunSpec
from manyways.builders.teams import TeamOpponents, read_teams
from manyways.config.files import read_run_config
from manyways.config.schema import Config
from manyways.core.errors import InputError, import_extra
from manyways.pipeline.env_validation import check_env_before_training
from manyways.pipeline.recovery import format_resume_command
from manyways.policy.family import Family
from manyways.storage.atomic import write_atomically
from manyways.storage.run_directory import RunDirectory
from manyways.training.checkpoint import restore_checkpoint, save_checkpoint
from manyways.training.inherited_state import apply_warm_start
from manyways.training.loggers import make_metrics_file_logger, open_tensorboard_logger
from manyways.training.loop import TrainingRun, compute_progress
from manyways.training.run_saver import RunSaver
from manyways.training.teacher import apply_teacher
from manyways.training.trainer import Trainer


class TrainingJob(NamedTuple):
    run_spec: RunSpec
    run_directory: RunDirectory | None  # None writes nothing
    resume: bool = False


@contextmanager
def open_training_run(job: TrainingJob) -> Iterator[TrainingRun]:
    """Yield the job's run, ready for the training loop. Its directory stays locked until the block ends."""
    run_spec, run_directory, resume = job
    _check_job(job)
    if not resume:
        check_env_before_training(run_spec.task)
    with ExitStack() as stack:
        trainer = stack.enter_context(closing(Trainer(run_spec)))
        if run_directory is None:
            apply_warm_start(trainer)
            apply_teacher(trainer)
            yield TrainingRun(RunSaver(trainer, None, None), callbacks=[])
            return

        stack.enter_context(run_directory.locked())
        if not resume:
            _check_directory_is_free(run_directory)  # another process may have taken it before the lock
            stack.enter_context(_free_directory_if_untrained(trainer, run_directory))
        stored_family = Family.load(run_directory.family) if run_directory.family.exists() else None
        _restore_or_initialize(trainer, run_directory)
        loggers = [make_metrics_file_logger(run_directory)]
        if run_spec.config.tensorboard:
            loggers.append(stack.enter_context(open_tensorboard_logger(run_directory.path / "tensorboard")))
        yield TrainingRun(RunSaver(trainer, run_directory, stored_family), loggers)


def check_can_resume(run_directory: RunDirectory) -> None:
    """Raise InputError unless `run_directory` can be resumed by itself."""
    path = run_directory.path
    is_team = (
        run_directory.contains_run and run_directory.config.exists() and read_run_config(run_directory).get("teams")
    )
    if is_team or read_teams(path):
        teams_path = str(path.resolve().parent if is_team else path)
        raise InputError(
            f"The teams of a run resume together. Run `manyways train --resume {shlex.quote(teams_path)}`, or call "
            f"manyways.resume_teams({teams_path!r})."
        )
    if run_directory.config.exists() and not run_directory.contains_run:
        raise InputError(
            f"{run_directory.path} holds no run to resume, only a config. To start one, pass {run_directory.config} "
            "to `train`, with another directory as `out`."
        )


def _check_job(job: TrainingJob) -> None:
    run_spec, run_directory, resume = job
    if run_spec.config.teams and not isinstance(run_spec.user_code.others, TeamOpponents):
        raise InputError("The setting teams is not for a single family. Pass --team NAME=PATTERN, or call train_teams.")
    if run_directory and not resume:
        _check_directory_is_free(run_directory)
    if run_spec.config.tensorboard:
        if run_directory is None:
            raise InputError("tensorboard=true writes to the run directory, but `out` is not set. Set either one.")
        import_extra("tensorboard", "tensorboard")


@contextmanager
def _free_directory_if_untrained(trainer: Trainer, run_directory: RunDirectory) -> Iterator[None]:
    """Delete a new run's files if it fails before its first iteration ends, so that the command can be repeated."""
    try:
        yield
    except BaseException:
        if not trainer.counters.iteration:
            for path in run_directory.training_files:
                path.unlink(missing_ok=True)
        raise


def _restore_or_initialize(trainer: Trainer, run_directory: RunDirectory) -> None:
    start_family = trainer.run_spec.start_family
    has_checkpoint = run_directory.checkpoint.exists()
    if has_checkpoint:
        restore_checkpoint(trainer, run_directory.checkpoint)
        _check_budget_is_not_shortened(trainer, run_directory)
    elif run_directory.family.exists():
        raise InputError(
            f"{run_directory.path} has no checkpoint, and starting again would replace its family. "
            "To train that family further, warm-start a new run with --from."
        )
    else:
        apply_warm_start(trainer)
        apply_teacher(trainer)
    # A warm start stores its initial family and checkpoint, so that it can resume without the earlier run.
    if start_family is not None and not run_directory.config.exists():
        copy.copy(start_family).save_unguarded(run_directory.start)  # saving may set the family's path
    _write_config(trainer.run_spec.config, run_directory)
    run_directory.mark_unfinished()
    run_directory.truncate_log(trainer.counters.log_rows)
    if (start_family is not None or trainer.run_spec.config.teacher) and not has_checkpoint:
        save_checkpoint(trainer, run_directory.checkpoint)


def _write_config(config: Config, run_directory: RunDirectory) -> None:
    if run_directory.config.exists() and not run_directory.has_generated_config:
        if Config.parse(read_run_config(run_directory)) == config:
            return
        run_directory.archive_file(run_directory.config, "edited")  # it may have the user's comments
    write_atomically(run_directory.config, config.as_toml().encode())


def _check_directory_is_free(run_directory: RunDirectory) -> None:
    if run_directory.path.is_file():
        raise InputError(f"out must be a directory, but {run_directory.path} is a file.")
    if run_directory.contains_run and run_directory.config.exists():
        command = format_resume_command(run_directory, Config.parse(read_run_config(run_directory)))
        raise InputError(
            f"{run_directory.path} already contains a run. Choose another directory, or continue that run: {command}"
        )
    for file in (*run_directory.training_files, run_directory.family, run_directory.record):
        if file.exists():
            raise InputError(f"A run in {run_directory.path} would replace {file}. Choose another directory as `out`.")


def _check_budget_is_not_shortened(trainer: Trainer, run_directory: RunDirectory) -> None:
    config = trainer.run_spec.config
    counters = trainer.counters
    stored_config = Config.parse(read_run_config(run_directory))
    is_budget_changed = (config.steps, config.minutes) != (stored_config.steps, stored_config.minutes)
    if is_budget_changed and compute_progress(config, counters) >= 1:
        raise InputError(
            f"{run_directory.path} has already taken {counters.steps:,} steps in {counters.seconds / 60:.1f} minutes. "
            "To extend it, give a larger total for steps or minutes."
        )
