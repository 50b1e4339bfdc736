"""Writing the report of one run or the comparison of several, and exporting clips."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Unpack

from pydantic import SkipValidation

from manyways.api.env_overrides import EnvOverrides, build_task_with_overrides, collect_overrides
from manyways.api.loading import FamilySource, PathLike, load
from manyways.api.process_settings import use_process_settings
from manyways.api.validation import validate_arguments
from manyways.builders.run_spec import matches_stored_config
from manyways.core.errors import InputError
from manyways.core.formatting import sanitize_file_name
from manyways.pipeline.reporting import REPORT_FILE, save_report_data, write_report_page
from manyways.policy.family import Family
from manyways.reports.comparison_page import ComparedRun, render_comparison_page
from manyways.reports.family_page import render_family_page
from manyways.reports.report_data import ReportData
from manyways.storage.clip_files import write_clip_files
from manyways.storage.guarded_write import check_replaceable, lock_file
from manyways.storage.run_directory import RunDirectory

_DEFAULT_REPORT_PATH = Path("report.html")


@use_process_settings()
@validate_arguments
def report(
    runs: SkipValidation[FamilySource | Sequence[FamilySource]],
    out: SkipValidation[PathLike | None] = None,
    *,
    clips: SkipValidation[PathLike | None] = None,
    **overrides: Unpack[EnvOverrides],
) -> Path:
    """Write a self-contained HTML page for one family, or one that compares several, and return its path.

    The page uses the episodes and clips stored in the run directory. They are collected again if any are missing,
    or if `overrides` are given.

    Args:
        out: The default is report.html: in the run directory for a single run, otherwise in the working directory.
        clips: An output directory for a GIF and an MP4 of each member. It requires a single run.
    """
    sources = [runs] if isinstance(runs, Family | str | os.PathLike) else runs
    families = [load(source) for source in sources]
    if not families:
        raise InputError("runs must contain at least one run; got none.")
    if len(families) > 1 and clips is not None:
        raise InputError(f"--clips requires one run; got {len(families)}.")
    directory = RunDirectory.from_family(families[0]) if len(families) == 1 else None
    default_path = directory.report if directory else _DEFAULT_REPORT_PATH
    path = Path(out or default_path)
    check_replaceable(path, REPORT_FILE, "--out")
    if len(families) > 1:
        return write_report_page(path, _render_comparison(families, overrides))
    (family,) = families
    with lock_file(path):
        if directory and path.resolve() == directory.report:
            family.check_file_is_unchanged()
        report_data = _load_or_collect_report_data(family, overrides, with_clips=True)
        if clips is not None:
            _write_clips(family, report_data, Path(clips))
        return write_report_page(path, render_family_page(family, report_data, _read_metrics_log(family)))


def _render_comparison(families: Sequence[Family], overrides: EnvOverrides) -> str:
    compared_runs = []
    for number, family in enumerate(families, 1):
        evaluation_data = _load_or_collect_report_data(family, overrides, with_clips=False).evaluation_data
        assert evaluation_data is not None  # only a time limit omits it
        name = family.source_path or f"run {number}"
        compared_runs.append(
            ComparedRun(
                name=name, family=family, evaluation_data=evaluation_data, metrics_log=_read_metrics_log(family)
            )
        )
    return render_comparison_page(compared_runs)


def _load_or_collect_report_data(family: Family, overrides: EnvOverrides, with_clips: bool) -> ReportData:
    directory = RunDirectory.from_family(family)
    config_overrides = collect_overrides(**overrides)
    stored_data = ReportData.load(directory.record, family) if directory and not config_overrides else None
    if stored_data and (stored_data.has_member_clips(family) if with_clips else stored_data.evaluation_data):
        return stored_data
    try:
        task = build_task_with_overrides(family, overrides, "report")
    except InputError as error:
        if not stored_data or not with_clips:  # a comparison needs episodes, but a page can do without clips
            raise
        warnings.warn(f"Some members have no clip. {error}", stacklevel=2)
        return stored_data
    # Overrides that only repeat the references to the user's code still describe the training environment.
    is_training_env = matches_stored_config(family, config_overrides)
    report_data = ReportData.collect(family, task, with_clips, is_training_env=is_training_env)
    if directory and with_clips and is_training_env:
        with suppress(InputError):  # the run is locked or has changed, and the stored data is only a cache
            save_report_data(report_data, family, directory)
    return report_data


def _read_metrics_log(family: Family) -> list[dict[str, Any]]:
    directory = RunDirectory.from_family(family)
    return directory.read_log() if directory else []


def _write_clips(family: Family, report_data: ReportData, output_directory: Path) -> None:
    from manyways.reports.video import convert_mp4_to_gif  # PyAV is slow to import

    clips = {}
    for number, (name, member) in enumerate(family.members.items(), 1):
        if clip := report_data.get_clip(member.latent):
            # The number keeps file names unique when two member names sanitize to the same text.
            clips[f"{number}-{sanitize_file_name(name)}"] = (clip, convert_mp4_to_gif(clip))
    write_clip_files(output_directory, clips)
