"""Loading a family from a run directory or a family file."""

import os
from pathlib import Path

from pydantic import SkipValidation

from manyways.config.files import read_run_config
from manyways.config.schema import Config
from manyways.core.errors import InputError
from manyways.pipeline.recovery import format_resume_command
from manyways.policy.family import Family
from manyways.reports.notebook import render_notebook_html
from manyways.storage.run_directory import RunDirectory

PathLike = str | os.PathLike[str]
FamilySource = SkipValidation[Family | PathLike]  # `load` validates it


def load(run: FamilySource) -> Family:
    """Load the family in a run directory or a family file. A `Family` is returned as it is. No stored code runs."""
    if isinstance(run, Family):
        return run
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"run must be a Family, or the path of a run directory or family file; got {run!r:.80}.")
    directory = RunDirectory(Path(run))
    if not directory.family.exists() and directory.config.exists() and directory.contains_run:
        command = format_resume_command(directory, Config.parse(read_run_config(directory)))
        raise InputError(f"There is no family at {run}, because training has not saved one. Continue with: {command}")
    return enable_notebook_display(Family.load(run))


def enable_notebook_display(family: Family) -> Family:
    """Inject the HTML renderer, which `Family` cannot import from the higher `reports` layer."""
    family.html_renderer = render_notebook_html
    return family
