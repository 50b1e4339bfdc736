"""An experiment's metrics per seed: their JSON file, and their Markdown tables with a verdict on each claim."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from manyways.core.errors import wrap_file_errors
from manyways.evaluation.statistics import compute_ci_half_width
from manyways.experiments.experiment import PINNED_SETTINGS, Experiment, Table
from manyways.storage.guarded_write import FileType, write_files

RESULTS_ARGUMENT = "--results"
_PAGE_MARKER = "`manyways reproduce` writes this page"
PAGE_FILE_TYPE = FileType("a results page", _PAGE_MARKER.encode())
_RESULT_FILE_TYPE = FileType("a stored result", b'"seeds"')
_PINNED_SETTINGS_TEXT = ", ".join(f"`{key}={str(value).lower()}`" for key, value in PINNED_SETTINGS.items())
_PREFACE = f"""# Results

{_PAGE_MARKER} from the JSON files beside it, which hold each run's settings and each
seed's values. A cell is the mean over the seeds ± the half-width of its 95% t interval. Where an experiment tests a
claim of the ADAP or DUPLEX paper, the claim is evaluated on each seed separately. The papers' tables were not
available, so no number here claims to match theirs.

Only `defaults` and `defaults-gymnasium` use all the defaults of a new run. Every other experiment sets
{_PINNED_SETTINGS_TEXT} wherever they apply.
"""
# Values of `env` in results stored by earlier releases, and their current equivalents.
_RENAMED_ENVS = {"manyways.experiments.knob:Scaled": "manyways.experiments.quality_threshold:ScaledRewardEnv"}
_RENAMED_LABELS = {"ADAP, default settings": "ADAP, axes = false"}  # likewise, for the labels of runs and rows
_DECIMALS_BY_MIN_MAGNITUDE = ((50, 0), (5, 1), (0.1, 2))
_MAX_DECIMALS = 3


class _StoredSeed(BaseModel):
    commit: str
    machine: str
    rows: dict[str, dict[str, float | None]]  # JSON has no NaN, so an undefined metric is null


class _StoredResult(BaseModel):
    seeds: dict[int, _StoredSeed]
    settings: dict[str, dict[str, Any]]


@dataclass
class Result:
    """The result of `manyways.reproduce` for one experiment."""

    name: str
    experiment: Experiment
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # each run's config, without the seed
    rows: dict[int, Table] = field(default_factory=dict)  # by seed
    origins: dict[int, dict[str, str]] = field(default_factory=dict)  # each seed's "commit" and "machine"

    @classmethod
    def load(cls, directory: Path, name: str, experiment: Experiment) -> Self:
        """Read `directory`/`name`.json. The result is empty if that file does not exist."""
        result = cls(name, experiment)
        path = directory / f"{name}.json"
        if not path.exists():
            return result
        with wrap_file_errors(path, _RESULT_FILE_TYPE.description):
            stored = _StoredResult.model_validate_json(path.read_bytes())
            for label, config in stored.settings.items():
                env = _RENAMED_ENVS.get(config["env"], config["env"])
                result.settings[_RENAMED_LABELS.get(label, label)] = config | {"env": env}
        for seed, stored_seed in stored.seeds.items():
            result.origins[seed] = {"commit": stored_seed.commit, "machine": stored_seed.machine}
            result.rows[seed] = {
                _RENAMED_LABELS.get(label, label): {
                    column: math.nan if value is None else value for column, value in row.items()
                }
                for label, row in stored_seed.rows.items()
            }
        return result

    def save(self, directory: Path) -> None:
        document = self.as_json()
        sections = []
        for section in ("seeds", "settings"):
            # One line per seed and per run keeps diffs readable.
            lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in document[section].items()]
            sections.append(f' "{section}": {{\n' + ",\n".join(lines) + "\n }")
        text = "{\n" + ",\n".join(sections) + "\n}\n"
        write_files({directory / f"{self.name}.json": (text.encode(), _RESULT_FILE_TYPE)}, RESULTS_ARGUMENT)

    def format_verdict(self, predicate: Callable[[Table], bool]) -> str:
        """Return "holds", "mixed" or "fails", with the number of seeds for which `predicate` is true."""
        outcomes = [predicate(table) for table in self.rows.values()]
        if not outcomes:
            return "not measured"
        counts = f"({sum(outcomes)} of {len(outcomes)})"
        if all(outcomes):
            return f"holds {counts}"
        return f"mixed {counts}" if any(outcomes) else f"fails {counts}"

    def as_json(self) -> dict[str, Any]:
        seeds = {}
        for seed in sorted(self.rows):
            rows = {
                label: {column: None if math.isnan(value) else value for column, value in row.items()}
                for label, row in self.rows[seed].items()
            }
            seeds[str(seed)] = self.origins[seed] | {"rows": rows}
        claims = {claim.text: self.format_verdict(claim.predicate) for claim in self.experiment.claims}
        return {"claims": claims, "seeds": seeds, "settings": self.settings}

    def as_markdown(self) -> str:
        experiment = self.experiment
        paragraphs = [f"## `{self.name}`", experiment.question, experiment.protocol]
        if self.rows:
            paragraphs += [self._format_metrics(), self._format_origins()]
        if experiment.claims:
            verdicts = [[claim.paper, claim.text, self.format_verdict(claim.predicate)] for claim in experiment.claims]
            paragraphs.append(format_markdown_table(["Paper", "Claim", "Verdict (seeds)"], verdicts))
        elif not self.rows:
            paragraphs.append("Not measured.")
        return "\n\n".join(paragraphs) + "\n"

    def _format_metrics(self) -> str:
        tables = list(self.rows.values())
        columns = list(dict.fromkeys(column for row in tables[0].values() for column in row))
        rows = []
        for label in tables[0]:
            cells = [_format_cell([table[label].get(column, math.nan) for table in tables]) for column in columns]
            rows.append([label, *cells])
        return format_markdown_table(["Run", *columns], rows)

    def _format_origins(self) -> str:
        seeds = ", ".join(map(str, sorted(self.rows)))
        commits = ", ".join(sorted({origin["commit"] for origin in self.origins.values()}))
        machines = ", ".join(sorted({origin["machine"] for origin in self.origins.values()}))
        return f"Seeds {seeds}; {commits}; {machines}."


def render_results_page(directory: Path, experiments: Mapping[str, Experiment]) -> str:
    sections = [Result.load(directory, name, experiment).as_markdown() for name, experiment in experiments.items()]
    return "\n".join([_PREFACE, *sections])


def format_markdown_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    separator = ["---"] * len(headers)
    return "\n".join(f"| {' | '.join(row)} |" for row in [headers, separator, *rows])


def _format_cell(seed_values: Sequence[float]) -> str:
    """Return "mean ± half-width" over the values that are not NaN, with their count if some are."""
    values = np.array([value for value in seed_values if not math.isnan(value)])
    if not len(values):
        return "-"
    mean = float(values.mean())
    half_width = compute_ci_half_width(values)
    decimals = _get_decimals(mean, half_width)
    text = f"{mean:,.{decimals}f}"
    if half_width:
        text += f" ± {half_width:,.{decimals}f}"
    if len(values) < len(seed_values):
        text += f" ({len(values)} of {len(seed_values)})"
    return text


def _get_decimals(mean: float, half_width: float) -> int:
    if half_width == 0 and mean.is_integer():
        return 0
    magnitude = max(abs(mean), half_width)
    return next((decimals for minimum, decimals in _DECIMALS_BY_MIN_MAGNITUDE if magnitude >= minimum), _MAX_DECIMALS)
