"""Keeping a run's report.html and its stored report data up to date."""

import warnings
from collections.abc import Callable
from pathlib import Path

from manyways.evaluation.evaluator import Evaluator
from manyways.policy.family import Family
from manyways.reports.family_page import render_family_page
from manyways.reports.report_data import ReportData
from manyways.reports.templates import GENERATOR_TAG
from manyways.storage.guarded_write import FileType, guard_write, write_files
from manyways.storage.run_directory import RunDirectory
from manyways.storage.serialization import read_checksum

REPORT_FILE = FileType("a manyways report", GENERATOR_TAG)
_RECORD_FILE = FileType("the stored data of a report", lambda path: read_checksum(path, "record") is not None)
_REPORT_TIME_FRACTION = 0.05  # of the training time
_MIN_REPORT_SECONDS = 4.0


def report_after_training(
    family: Family, evaluator: Evaluator, run_directory: RunDirectory, on_progress: Callable[[str], object] | None
) -> None:
    """Collect the report's data and write its page. The family is already saved, so an error is only a warning."""
    try:
        is_enabled = family.config["report"] and not family.summary.get("too_short")
        if is_enabled and not (run_directory.report.exists() and _has_member_data(family, run_directory)):
            time_limit = max(_REPORT_TIME_FRACTION * family.summary["seconds"], _MIN_REPORT_SECONDS)
            report_data = ReportData.collect(
                family,
                evaluator.task,
                family.config["clips"],
                time_limit=time_limit,
                evaluator=evaluator,
                on_progress=on_progress,
            )
            save_report_data(report_data, family, run_directory)
        refresh_report(family)
    except Exception as error:
        warnings.warn(f"The family is saved, but its report failed: {error}", stacklevel=2)


def save_report_data(report_data: ReportData, family: Family, run_directory: RunDirectory) -> None:
    """Store `report_data` in the family's run, unless another writer has changed that family."""
    with guard_write(run_directory.record, _RECORD_FILE, "run directory"):
        family.check_file_is_unchanged()
        report_data.save(run_directory.record)


def refresh_report(family: Family) -> None:
    """Render the page of the family's run again from its stored report data, without running any episode."""
    run_directory = RunDirectory.from_family(family)
    if run_directory is None:
        return
    if report_data := ReportData.load(run_directory.record, family):
        write_report_page(run_directory.report, render_family_page(family, report_data, run_directory.read_log()))
    else:
        remove_outdated_report(family)


def remove_outdated_report(family: Family) -> None:
    """Delete the page of the family's run if it describes other weights. The caller holds the run's lock."""
    run_directory = RunDirectory.from_family(family)
    if run_directory is None or not REPORT_FILE.matches(run_directory.report):
        return
    if run_directory.record.exists() and ReportData.load(run_directory.record, family) is None:
        run_directory.report.unlink()


def write_report_page(path: Path, html: str) -> Path:
    write_files({path: (html.encode(), REPORT_FILE)}, "--out")
    return path


def _has_member_data(family: Family, run_directory: RunDirectory) -> bool:
    report_data = ReportData.load(run_directory.record, family)
    if report_data is None:
        return False
    return all(report_data.find_latent_index(member.latent) is not None for member in family.members.values())
