"""Terminal output of `train` and `check`."""

from __future__ import annotations

import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from manyways.cli.console import print_line, print_table
from manyways.cli.member_output import get_named_feature_map, print_selection
from manyways.core.formatting import format_number

if TYPE_CHECKING:
    from manyways.pipeline.env_check import CheckResult
    from manyways.policy.family import Family

_MAX_LISTED_FEATURES = 8
_TARGET_INSET = 0.2  # of the feature's range
_MAX_DURATION_IN_SECONDS = 120  # longer durations are printed in minutes


def print_training_summary(family: Family) -> None:
    from manyways.storage.run_directory import RunDirectory

    config = family.config
    summary = family.summary
    run_path = str(family.source_path)
    print_line(
        f"Trained {config['method']} on {config['env']}: {summary['steps']:,} steps in {summary['seconds']:.0f} s. "
        f"The run is in {run_path}"
    )
    print_selection(family)
    _print_cross_play(family)
    _print_warm_start_changes(family)
    report_path = RunDirectory(Path(run_path)).report
    if report_path.exists():
        print_line(f"Report: {report_path}")
    _print_next_commands(family, run_path)


def print_check_result(result: CheckResult) -> None:
    if result.steps_per_second:
        _print_random_policy_results(result)
    if result.training_seconds is not None:
        seconds = result.training_seconds
        duration = f"{seconds:.0f} s" if seconds < _MAX_DURATION_IN_SECONDS else f"{seconds / 60:,.0f} minutes"
        print_line(f"Training for {result.training_steps:,} steps should take about {duration}, after compilation.")
    for message in result.warnings:
        print_line(f"Warning: {message}")
    for message in result.faults:
        print_line(f"Error: {message}")
    if not result.faults:
        print_line("No errors found.")


def _print_random_policy_results(result: CheckResult) -> None:
    agent_count = "1 agent" if result.agents == 1 else f"{result.agents} agents"
    features = ", ".join(result.features[:_MAX_LISTED_FEATURES])
    if len(result.features) > _MAX_LISTED_FEATURES:
        features += f" and {len(result.features) - _MAX_LISTED_FEATURES} more"
    print_line(f"{result.env}: {agent_count}; the features are {features}.")
    if result.lives:
        episodes = (
            f"{result.lives} random-policy episodes had a mean length of {format_number(result.mean_length)} "
            f"and a mean return of {format_number(result.random_return)}"
        )
    else:
        episodes = "No random-policy episode ended"
    print_line(f"{episodes}, at {result.steps_per_second:,.0f} steps/s.")
    if result.draws:
        print_line("It renders frames, so reports will have clips.")
    else:
        print_line("It renders no frames, so reports will plot the features instead.")


def _print_cross_play(family: Family) -> None:
    from manyways.reports.cross_play_table import tabulate_cross_play

    if rows := tabulate_cross_play(family):
        print_line()
        print_line("Score of each row against each column, with a draw as half a win:")
        headers = ["Member", *(row.name for row in rows), "Wins against random", "Rating"]
        print_table(headers, [[row.name, *(cell.text for cell in row.cells), row.win_rate, row.rating] for row in rows])
        print_line()


def _print_warm_start_changes(family: Family) -> None:
    rows = [
        [
            name,
            f"{format_number(before['mean_return'])} -> {format_number(after.mean_return)}",
            f"{format_number(before['quality'])} -> {format_number(after.quality)}",
            "unchanged" if before["traits"] == after.traits else f"{before['traits']} -> {after.traits}",
        ]
        for name, before in family.summary.get("before", {}).items()
        if (after := family.members.get(name))
    ]
    if rows:
        print_line()
        print_table([f"Since {family.config['start_from']}", "Return", "Quality", "Traits"], rows, text_columns=(0, 3))
        print_line()


def _print_next_commands(family: Family, run_path: str) -> None:
    from manyways.config.schema import Config

    config = Config.parse(family.config)

    def print_command(arguments: list[str], code_keys: list[str]) -> None:
        """A stored run never imports user code, so the command repeats the flags for the config's `code_keys`."""
        code_flags = config.get_code_flags([*code_keys, "features", "others"])
        print_line(f"  manyways {shlex.join([*arguments, *code_flags])}")

    print_line()
    print_line("Next:")
    if family.summary.get("learned", True):
        changed_env = "cartpole/left" if config.env == "cartpole" else "CHANGED_ENV"
        if target := suggest_target(family):
            print_command(["target", run_path, target], ["env"])
        print_command(["eval", run_path], ["env"])
        if not config.teams:
            print_command(["adapt", run_path, "--env", changed_env], [])
    resume_path = str(Path(run_path).parent) if config.teams else run_path
    print_command(["train", "--resume", resume_path, "--steps", str(2 * family.summary["steps"])], ["env", "method"])
    if not family.config["features"]:
        print_line(
            "To choose how the members differ, train with --features NAME,NAME: info keys, observation indices, or the "
            "features that `manyways check` lists. `manyways target` then gives a member with given values."
        )


def suggest_target(family: Family) -> str | None:
    """Return FEATURE=VALUE for the feature that moved most, with a value inside its range and far from the anchor's."""
    feature_map = get_named_feature_map(family)
    if feature_map is None:
        return None
    widths = {
        name: (high - low) / std
        for (name, (low, high)), std in zip(feature_map.ranges.items(), feature_map.step_std, strict=True)
        if name not in feature_map.unmoved_features and high > low
    }
    if not widths:
        return None
    name = max(widths, key=widths.__getitem__)
    low, high = feature_map.ranges[name]
    anchor_value = feature_map.predict_features(feature_map.model.space.anchor)[name]
    inset = _TARGET_INSET * (high - low)
    value = max(low + inset, high - inset, key=lambda candidate: abs(candidate - anchor_value))
    return f"{name}={round(value, 1 - math.floor(math.log10(high - low))):.12g}"
