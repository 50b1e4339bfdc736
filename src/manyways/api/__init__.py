"""The public functions and the validation of their arguments. Each CLI subcommand calls one of them."""

from manyways.api.editing import edit_run
from manyways.api.environments import check, fill_seats, make
from manyways.api.evaluation import compare, evaluate, tournament
from manyways.api.exporting import export
from manyways.api.loading import load
from manyways.api.members import adapt, select, target
from manyways.api.playing import play
from manyways.api.reporting import report
from manyways.api.skill import calibrate_skill
from manyways.api.teams import resume_teams, train_teams
from manyways.api.training import resume, sweep, train

__all__ = [
    "adapt",
    "calibrate_skill",
    "check",
    "compare",
    "edit_run",
    "evaluate",
    "export",
    "fill_seats",
    "load",
    "make",
    "play",
    "report",
    "resume",
    "resume_teams",
    "select",
    "sweep",
    "target",
    "tournament",
    "train",
    "train_teams",
]
