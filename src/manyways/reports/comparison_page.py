"""The page that compares runs. Runs that differ only in their seed form a group, with intervals over the seeds."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from manyways.core.config_base import flatten_keys
from manyways.core.errors import InputError
from manyways.core.palette import get_series_color
from manyways.evaluation.comparison import Evaluation, compare_evaluations, list_config_differences
from manyways.evaluation.episode_data import EvaluationData
from manyways.evaluation.statistics import compute_ci_half_width
from manyways.evaluation.verdict import Verdict, build_verdict
from manyways.policy.family import Family
from manyways.reports.charts import (
    LARGE_MARKER_SIZE,
    Figure,
    MetricsLog,
    downsample_metric,
    make_error_bars,
    make_figure,
    make_reference_line,
    make_trace,
)
from manyways.reports.templates import render_template

_MAX_KEYS_IN_GROUP_NAME = 4
_BASELINE_METHOD = "plain"


class ComparedRun(NamedTuple):
    name: str
    family: Family
    evaluation_data: EvaluationData
    metrics_log: MetricsLog


class _Interval(NamedTuple):
    mean: float | None  # None if no seed has a value
    half_width: float | None  # None with fewer than two values


class _GroupStatistics(NamedTuple):
    seed_count: int
    mean_return: _Interval  # with one seed, the interval is over its episodes and latents
    normalized_return: _Interval  # 0 for the random policy, 1 for the baseline method
    distinct_members: _Interval
    meeting_floor: _Interval
    traceability: _Interval
    effective_members: _Interval
    diversity_score: _Interval


class _Section(NamedTuple):
    """The runs on one environment."""

    env: str
    runs: list[tuple[str, Evaluation, Verdict]]
    groups: dict[str, _GroupStatistics]
    random_return: float
    has_baseline: bool
    notes: list[str]


def render_comparison_page(runs: Sequence[ComparedRun]) -> str:
    runs_by_env: dict[str, list[ComparedRun]] = {}
    for run in runs:
        runs_by_env.setdefault(run.evaluation_data.env_info.env, []).append(run)
    sections = []
    figures = {}
    for index, (env, env_runs) in enumerate(runs_by_env.items()):
        groups = _group_by_config([run.family for run in env_runs])
        section = _build_section(env, env_runs, groups)
        sections.append(section)
        figures[f"tradeoff-{index}"] = _make_tradeoff_figure(section)
        figures[f"training-{index}"] = _make_training_figure(env_runs, groups)
    return render_template("comparison.html", sections=sections, data={"figures": figures})


def _build_section(env: str, runs: Sequence[ComparedRun], groups: Mapping[str, Sequence[int]]) -> _Section:
    evaluations = _evaluate_with_equal_samples(runs)
    verdicts = [build_verdict(run.family) for run in runs]
    random_return = float(np.mean([evaluation.random_return for evaluation in evaluations]))
    baseline_returns = [
        evaluation.mean_return
        for run, evaluation in zip(runs, evaluations, strict=True)
        if run.family.config["method"] == _BASELINE_METHOD
    ]
    baseline_gain = float(np.mean(baseline_returns)) - random_return if baseline_returns else 0.0
    notes = [note for evaluation in evaluations for note in evaluation.notes]
    notes += list_config_differences([run.family for run in runs])
    return _Section(
        env=env,
        runs=list(zip([run.name for run in runs], evaluations, verdicts, strict=True)),
        groups={
            name: _summarize_group(
                [evaluations[index] for index in indices],
                [verdicts[index] for index in indices],
                random_return,
                baseline_gain,
            )
            for name, indices in groups.items()
        },
        random_return=random_return,
        has_baseline=bool(baseline_returns),
        notes=list(dict.fromkeys(notes)),
    )


def _evaluate_with_equal_samples(runs: Sequence[ComparedRun]) -> list[Evaluation]:
    """Truncate every run's data to the same latent and episode counts, on which the diversity metrics depend."""
    first_run, *other_runs = runs
    for run in other_runs:
        if run.evaluation_data.env_info.feature_names != first_run.evaluation_data.env_info.feature_names:
            raise InputError(
                f"{first_run.name} and {run.name} have different features. Pass --features to use the same for all."
            )
    sampled_count = min(len(run.evaluation_data.sampled_indices) for run in runs)
    episode_count = min(run.evaluation_data.episodes.returns.shape[1] for run in runs)
    return compare_evaluations(
        [(run.family, run.evaluation_data.truncate(sampled_count, episode_count)) for run in runs]
    )


def _group_by_config(families: Sequence[Family]) -> dict[str, list[int]]:
    """Return the indices of each group's families.

    A group's name is its method, followed by the settings that differ between the groups of that method.
    """
    configs = [
        {key: value for key, value in flatten_keys(family.config).items() if key != "seed"} for family in families
    ]
    indices_by_config: dict[str, list[int]] = {}
    for index, config in enumerate(configs):
        indices_by_config.setdefault(json.dumps(config, sort_keys=True), []).append(index)
    groups: dict[str, list[int]] = {}
    for indices in indices_by_config.values():
        config = configs[indices[0]]
        same_method_configs = [other for other in configs if other["method"] == config["method"]]
        differing_keys = [key for key in config if any(other.get(key) != config[key] for other in same_method_configs)]
        settings = [f"{key}={config[key]}" for key in differing_keys[:_MAX_KEYS_IN_GROUP_NAME]]
        name = ", ".join([config["method"], *settings])
        if name in groups:
            name = f"{name} ({len(groups) + 1})"
        groups[name] = indices
    return groups


def _compute_interval(seed_values: Sequence[float | None]) -> _Interval:
    values = np.array([value for value in seed_values if value is not None])
    mean = float(values.mean()) if values.size else None
    half_width = compute_ci_half_width(values) if values.size > 1 else None
    return _Interval(mean, half_width)


def _summarize_group(
    evaluations: Sequence[Evaluation], verdicts: Sequence[Verdict], random_return: float, baseline_gain: float
) -> _GroupStatistics:
    returns = [evaluation.mean_return for evaluation in evaluations]
    mean_return = float(np.mean(returns))
    half_width = compute_ci_half_width(np.array(returns)) if len(returns) > 1 else evaluations[0].margin
    normalized_return = _Interval(None, None)
    if baseline_gain > 0:
        normalized_return = _Interval((mean_return - random_return) / baseline_gain, half_width / baseline_gain)
    distinct_counts = [None if verdict.learned is None else verdict.distinct_count for verdict in verdicts]
    # A seed with fewer than two latents above the floor has no diversity metrics, and counts as one behavior.
    diversities = [evaluation.diversity for evaluation in evaluations]
    return _GroupStatistics(
        seed_count=len(evaluations),
        mean_return=_Interval(mean_return, half_width),
        normalized_return=normalized_return,
        distinct_members=_compute_interval(distinct_counts),
        meeting_floor=_compute_interval([evaluation.meeting_floor for evaluation in evaluations]),
        traceability=_compute_interval([metrics.traceability if metrics else None for metrics in diversities]),
        effective_members=_compute_interval([metrics.effective_members if metrics else 1.0 for metrics in diversities]),
        diversity_score=_compute_interval([metrics.score if metrics else 0.0 for metrics in diversities]),
    )


def _make_tradeoff_figure(section: _Section) -> Figure:
    """The axes include a score of 0 and the random policy's return, so a negligible gap cannot fill the chart."""
    traces = []
    for index, (name, group) in enumerate(section.groups.items()):
        color = get_series_color(index)
        trace = make_trace(
            name,
            np.array([group.diversity_score.mean]),
            np.array([group.mean_return.mean]),
            color,
            mode="markers",
            marker={"size": LARGE_MARKER_SIZE},
            error_x=make_error_bars([group.diversity_score.half_width or 0], color),
            error_y=make_error_bars([group.mean_return.half_width or 0], color),
        )
        traces.append(trace)
    random_line = make_reference_line(section.random_return, "random policy")
    figure = make_figure(traces, "diversity score", "return", shapes=[random_line])
    figure["layout"]["xaxis"]["rangemode"] = "tozero"
    return figure


def _make_training_figure(runs: Sequence[ComparedRun], groups: Mapping[str, Sequence[int]]) -> Figure:
    traces = []
    for group_index, (name, run_indices) in enumerate(groups.items()):
        for run_index in run_indices:
            steps, returns = downsample_metric(runs[run_index].metrics_log, "return")
            traces.append(make_trace(name, steps, returns, get_series_color(group_index), opacity=0.8))
    return make_figure(traces, "training steps", "return")
