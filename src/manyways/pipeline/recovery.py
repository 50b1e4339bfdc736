"""Saving what a run has trained when a signal or an error ends it, and telling the user how to continue."""

import os
import shlex
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np

from manyways.builders.user_code import CODE_KEYS
from manyways.config.schema import Config
from manyways.pipeline.reporting import remove_outdated_report
from manyways.policy.family import Family
from manyways.storage.run_directory import FAMILY_FILE_NAME, RunDirectory
from manyways.training.loop import TrainingRun
from manyways.training.signals import defer_stop_signals
from manyways.training.trainer import DivergenceError


class TrainingInterrupted(KeyboardInterrupt):
    """A signal stopped training, selection or the report. `family` has the weights that were saved."""

    family: Family | None = None


@contextmanager
def save_runs_on_failure(runs: Sequence[TrainingRun]) -> Iterator[None]:
    """If the block raises, save `runs`. The exception gets the first run's `family`, and a note on how to continue."""
    try:
        yield
    except BaseException as error:
        with defer_stop_signals():
            families = [_save_run(run, error) for run in runs]
            notes = [
                _describe_recovery(run, family, is_on_exception=run is runs[0])
                for run, family in zip(runs, families, strict=True)
                if family
            ]
        if isinstance(error, KeyboardInterrupt):
            interrupt = TrainingInterrupted(" ".join(["Stopped.", *notes]))
            interrupt.family = families[0]
            raise interrupt from error
        vars(error)["family"] = families[0]
        for note in notes:
            error.add_note(note)
        raise


def format_resume_command(run_directory: RunDirectory, config: Config) -> str:
    """Return the command that continues a run. It names the user's code again, which a stored run never imports."""
    flags = config.get_code_flags(CODE_KEYS)
    path = os.fspath(run_directory.path.parent if config.teams else run_directory.path)  # teams resume together
    if any("__main__:" in flag or "<" in flag for flag in flags):  # objects that only a Python program can pass
        names = ["env_args" if flag == "--env-arg" else flag.removeprefix("--") for flag in dict.fromkeys(flags[::2])]
        arguments = "".join(f", {name}=..." for name in names)
        return f"manyways.{'resume_teams' if config.teams else 'resume'}({path!r}{arguments})"
    return shlex.join(["manyways", "train", "--resume", path, *flags])


def _save_run(run: TrainingRun, error: BaseException) -> Family | None:
    """Return the run's latest usable family. A failure here is a warning, so that it does not hide `error`."""
    if not run.trainer.counters.iteration:
        return None
    try:
        if not isinstance(error, DivergenceError) and _has_finite_weights(run):
            run.saver.save()
        if run.saver.family:
            remove_outdated_report(run.saver.family)
        if run.saver.family and run.saver.run_directory is None:
            run.saver.family.save(Path(tempfile.mkdtemp(prefix="manyways-recovered-")) / FAMILY_FILE_NAME)
    except Exception as save_error:
        warnings.warn(f"The run could not be saved completely: {save_error}", stacklevel=2)
    return run.saver.family


def _has_finite_weights(run: TrainingRun) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run.trainer.policy))


def _describe_recovery(run: TrainingRun, family: Family, is_on_exception: bool) -> str:
    team = f" of the team {run.team}" if run.team else ""
    description = f"The family{team} at {family.summary['steps']:,} steps"
    run_directory = run.saver.run_directory
    if run_directory is None:
        locations = ["is this exception's `family`"] if is_on_exception else []
        locations += [f"is saved in {family.source_path}"] if family.path else []
        return f"{description} {', and '.join(locations) or 'could not be saved'}."
    command = format_resume_command(run_directory, run.trainer.run_spec.config)
    return f"{description} is saved in {run_directory.path}. Continue with: {command}"
