"""Callbacks that record metrics: metrics.jsonl, TensorBoard, and a progress bar or progress lines on stderr."""

import datetime
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from manyways.builders.run_spec import RunSpec
from manyways.builders.self_play import build_pool_layout
from manyways.learners.ppo import PPOSettings
from manyways.learners.sac import SACSettings
from manyways.storage.names import escape_control_characters
from manyways.storage.run_directory import RunDirectory
from manyways.training.callbacks import Callback, MetricsRow, TrainingUpdate

_PROGRESS_LINE_INTERVAL_SECONDS = 10
_PROGRESS_BAR_WIDTH = 20
_MAX_BAR_FRACTION = 0.999  # rich stops the spinner at 1, but selection and the report are still to come

StatusCallback = Callable[[str], object]


def make_metrics_file_logger(run_directory: RunDirectory) -> Callback:
    return lambda update: run_directory.append_log_row(update.metrics)


@contextmanager
def open_tensorboard_logger(log_directory: Path) -> Iterator[Callback]:
    from tensorboard.summary import Writer

    with closing(Writer(str(log_directory))) as writer:

        def write_scalars(update: TrainingUpdate) -> None:
            for name, value in update.metrics.items():
                if value is not None and name != "steps":
                    writer.add_scalar(name, value, update.metrics["steps"])
            writer.flush()

        yield write_scalars


class ProgressDisplay(NamedTuple):
    show_update: Callback  # during training
    show_status: StatusCallback  # during selection and the report


@contextmanager
def open_progress_displays(run_specs: Mapping[str, RunSpec]) -> Iterator[dict[str, ProgressDisplay]]:
    """Print each run's main settings. Then show live bars if stderr is a terminal, and otherwise lines at intervals.

    The keys of `run_specs` label the output; "" adds no label.
    """
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    prefixes = {label: f"{label}: " if label else "" for label in run_specs}
    for label, run_spec in run_specs.items():
        console.print(escape_control_characters(prefixes[label] + describe_run(run_spec)), soft_wrap=True)
    if not console.is_terminal:
        yield {label: _make_line_display(console, prefix) for label, prefix in prefixes.items()}
        return
    columns = SpinnerColumn(), BarColumn(_PROGRESS_BAR_WIDTH), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bars:
        yield {label: _make_bar_display(bars, prefix) for label, prefix in prefixes.items()}


def describe_run(run_spec: RunSpec) -> str:
    """Return the choices that defaults may have made: the method, learner, discount, batch, budget and rewards."""
    config = run_spec.config
    spec = run_spec.task.spec
    settings = config.learner_settings
    step_count = settings.envs * spec.agents * settings.rollout
    agents_text = f" x {spec.agents} agents" if spec.agents > 1 else ""
    description = (
        f"Training {config.method} on {config.env} with {config.learner.upper()}: discount {settings.gamma:g}, "
        f"{step_count:,} steps an iteration ({settings.envs:,} envs{agents_text} x {settings.rollout:,} steps)"
    )
    if isinstance(settings, SACSettings):
        description += f", batches of {settings.batch:,}"
    if spec.agents > 1:
        description += f", {spec.rewards} rewards (set `rewards` to change that)"
    if build_pool_layout(config, run_spec.task):
        description += f", self-play with a pool of {config.self_play.pool} snapshots"
    if isinstance(settings, PPOSettings):
        description += f"; {settings.epochs} epochs of {settings.minibatches} minibatches, entropy {settings.entropy:g}"
    if config.steps is not None:
        description += f"; {config.steps:,} steps in total"
    return f"{description}."


class _StatusFormatter:
    def __init__(self) -> None:
        self._first_row: MetricsRow | None = None
        self._last_return: float | None = None

    def format_status(self, row: MetricsRow) -> str:
        if row["return"] is not None:
            self._last_return = row["return"]
        return_text = "" if self._last_return is None else f"return {self._last_return:,.4g}, "
        if "rating" in row:  # in self-play, the mean return stays near 0
            return_text = f"wins {row['win_rate']:.0%} against random, rating {round(row['rating']):,}, "
        speed_text = f"{row['steps_per_second']:,} steps/s"
        return f"{row['progress']:4.0%}  {row['steps']:,} steps, {return_text}{speed_text}, {self._format_phase(row)}"

    def _format_phase(self, row: MetricsRow) -> str:
        if row["progress"] >= 1:
            return "selecting members and writing the report"
        if self._first_row is None:  # its time includes compilation, so the estimate starts after it
            self._first_row = row
            return "compiled"
        elapsed_seconds = row["seconds"] - self._first_row["seconds"]
        completed_fraction = max(row["progress"] - self._first_row["progress"], 1e-9)
        remaining_seconds = elapsed_seconds / completed_fraction * (1 - row["progress"])
        return f"{datetime.timedelta(seconds=round(remaining_seconds))} left"


def _make_bar_display(bars: Progress, prefix: str) -> ProgressDisplay:
    formatter = _StatusFormatter()
    task_id = bars.add_task(f"{prefix}compiling", total=1)

    def update_bar(update: TrainingUpdate) -> None:
        completed = min(update.metrics["progress"], _MAX_BAR_FRACTION)
        bars.update(task_id, completed=completed, description=prefix + formatter.format_status(update.metrics))

    return ProgressDisplay(update_bar, lambda status: bars.update(task_id, description=prefix + status))


def _make_line_display(console: Console, prefix: str) -> ProgressDisplay:
    formatter = _StatusFormatter()
    last_line_time = -math.inf

    def print_status(status: str, is_forced: bool = False) -> None:
        nonlocal last_line_time
        if is_forced or time.monotonic() - last_line_time >= _PROGRESS_LINE_INTERVAL_SECONDS:
            last_line_time = time.monotonic()
            console.print(prefix + status, soft_wrap=True)

    def print_update(update: TrainingUpdate) -> None:
        print_status(formatter.format_status(update.metrics), is_forced=update.metrics["progress"] >= 1)

    return ProgressDisplay(print_update, print_status)
