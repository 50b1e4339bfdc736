"""The report page of one family. Its claims come from the verdict, and its figures from `LatentEntries`."""

from typing import NamedTuple

import tomli_w

from manyways.evaluation.comparison import compare_evaluations
from manyways.evaluation.verdict import build_verdict
from manyways.policy.family import Family
from manyways.reports.charts import Figure, MetricsLog
from manyways.reports.commands import CommandFormatter
from manyways.reports.cross_play_table import tabulate_cross_play
from manyways.reports.family_charts import (
    make_context_figures,
    make_quality_figure,
    make_self_play_figures,
    make_training_figure,
)
from manyways.reports.feature_sections import list_range_rows, tabulate_feature_means, tabulate_targets
from manyways.reports.latent_entries import Badge, LatentEntries, collect_latent_entries, has_unnamed_features
from manyways.reports.latent_map import make_latent_map
from manyways.reports.report_data import ReportData
from manyways.reports.templates import encode_base64, render_template


class _OverlayLabel(NamedTuple):
    text: str  # as drawn in the image
    badge: Badge | None  # None if the latent is no longer a member


def render_family_page(family: Family, report_data: ReportData, metrics_log: MetricsLog) -> str:
    verdict = build_verdict(family)
    data = report_data.evaluation_data
    evaluation = compare_evaluations([(family, data)], verdict.floor)[0] if data else None
    is_selection_env = report_data.is_training_env and verdict.other_env is None
    entries = collect_latent_entries(family, report_data, evaluation, verdict.candidates if is_selection_env else [])
    commands = CommandFormatter(family)
    random_return = evaluation.random_return if evaluation else None
    if is_selection_env:
        random_return = family.summary.get("random_return", random_return)
    is_unnamed = has_unnamed_features(family, entries.feature_names)
    feature_map = family.feature_map if is_selection_env else None
    range_rows = list_range_rows(feature_map, entries, is_unnamed) if feature_map else []

    figures: dict[str, Figure | None] = {
        "quality": None if verdict.learned is False else make_quality_figure(entries, verdict.floor),
        "training": make_training_figure(metrics_log, random_return if report_data.is_training_env else None),
        **make_self_play_figures(metrics_log),
    }
    for index, figure in enumerate(make_context_figures(entries, data) if data else []):
        figures[f"context-{index}"] = figure
    script_data = {
        "figures": {element_id: figure for element_id, figure in figures.items() if figure},
        "latentMap": make_latent_map(family, entries, commands),
        "targets": tabulate_targets(feature_map, range_rows, commands) if feature_map else [],
        "clips": {index: encode_base64(clip) for index, clip in report_data.clips.items()},
    }
    return render_template(
        "family.html",
        family=family,
        verdict=verdict,
        entries=entries,
        is_selection_env=is_selection_env,
        report_data=report_data,
        env=evaluation.env if evaluation else family.config["env"],
        fixed_context=evaluation.context if evaluation else {},
        random_return=random_return,
        # Where the report's few episodes disagree about learning, the verdict stands.
        notes=evaluation.notes if evaluation and (evaluation.learned or not report_data.is_training_env) else [],
        is_unnamed=is_unnamed,
        feature_means=tabulate_feature_means(entries),
        range_rows=range_rows,
        cross_play_rows=tabulate_cross_play(family) if report_data.is_training_env else [],
        overlay_labels=_list_overlay_labels(report_data, entries),
        report_command=commands.format_report(),
        config_toml=tomli_w.dumps(family.config),
        data=script_data,
    )


def _list_overlay_labels(report_data: ReportData, entries: LatentEntries) -> list[_OverlayLabel]:
    badges = {entry.data_index: entry.badge for entry in reversed(entries.members.values())}
    return [_OverlayLabel(text, badges.get(index)) for index, text in report_data.overlay_labels.items()]
