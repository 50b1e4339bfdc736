"""The HTML that a notebook displays for a family: its verdict, and its members with any stored clips."""

from manyways.evaluation.verdict import build_verdict
from manyways.policy.family import Family
from manyways.reports.report_data import ReportData
from manyways.reports.templates import render_template
from manyways.storage.run_directory import RunDirectory


def render_notebook_html(family: Family) -> str:
    run_directory = RunDirectory.from_family(family)
    report_data = ReportData.load(run_directory.record, family) if run_directory else None
    clips = {name: report_data and report_data.get_clip(member.latent) for name, member in family.members.items()}
    return render_template(
        "notebook.html",
        method=family.config.get("method"),
        env=family.config.get("env"),
        verdict=build_verdict(family),
        members=family.members,
        clips=clips,
    )
