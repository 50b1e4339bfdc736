"""Do the members of finished runs meet the floor on new episodes, and what do selection and the report cost?

    python benchmarks/verdicts.py RUN [RUN ...] [--episodes 500] [--import-code]

The report's time is the interval between the last write of the family and that of the page, so give runs that have not
been copied or edited since training. A run whose environment is user code is skipped without --import-code.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import manyways
from manyways.cli.console import print_table
from manyways.evaluation.verdict import build_verdict
from manyways.storage.run_directory import RunDirectory

SEED = 987_654
MAX_OVERHEAD_FRACTION = 0.2
MAX_OVERHEAD_SECONDS = 8
MIN_PASS_FRACTION = 0.95


@dataclass(frozen=True)
class RunResult:
    env: str
    floor: float
    qualities: dict[str, float]  # on new episodes, of the members that the verdict says meet the floor
    training_seconds: float
    selection_seconds: float
    report_seconds: float | None

    @property
    def pass_count(self) -> int:
        return sum(quality >= self.floor for quality in self.qualities.values())

    @property
    def is_within_budget(self) -> bool:
        overhead_seconds = self.selection_seconds + (self.report_seconds or 0)
        return overhead_seconds <= max(MAX_OVERHEAD_FRACTION * self.training_seconds, MAX_OVERHEAD_SECONDS)


def measure_run(path: Path, episode_count: int, import_code: bool) -> RunResult:
    family = manyways.load(path)
    verdict = build_verdict(family)
    overrides: Any = {"env": family.config["env"]} if import_code and ":" in family.config["env"] else {}
    evaluation = manyways.evaluate(family, episodes=episode_count, latents=1, seed=SEED, **overrides)
    directory = RunDirectory(path)
    report_seconds = None
    if directory.report.exists():
        report_seconds = directory.report.stat().st_mtime - directory.family.stat().st_mtime
    return RunResult(
        env=evaluation.env,
        floor=verdict.floor,
        qualities={
            name: member.quality or 0.0
            for name, member in evaluation.members.items()
            if verdict.members[name].meets_floor
        },
        training_seconds=family.summary["seconds"],
        selection_seconds=family.summary.get("selection_seconds", 0),
        report_seconds=report_seconds,
    )


def format_row(path: Path, result: RunResult) -> list[str]:
    return [
        str(path),
        result.env,
        f"{result.pass_count} of {len(result.qualities)}",
        f"{min(result.qualities.values()):.3f}" if result.qualities else "-",
        f"{result.training_seconds:.0f}",
        f"{result.selection_seconds:.1f}",
        "-" if result.report_seconds is None else f"{result.report_seconds:.1f}",
        "yes" if result.is_within_budget else "NO",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--episodes", type=int, default=500, help="New episodes for each member.")
    parser.add_argument("--import-code", action="store_true", help="Import the environments that the runs name.")
    arguments = parser.parse_args()
    results = {}
    for path in arguments.runs:
        try:
            results[path] = measure_run(path, arguments.episodes, arguments.import_code)
        except manyways.InputError as error:
            print(f"Skipped {path}: {error}")
    headers = ["Run", "Env", "At the floor", "Lowest", "Training, s", "Selection, s", "Report, s", "Within budget"]
    print_table(headers, [format_row(path, result) for path, result in results.items()], text_columns=(0, 1))

    pass_count = sum(result.pass_count for result in results.values())
    member_count = sum(len(result.qualities) for result in results.values())
    anchor_count = sum("anchor" in result.qualities for result in results.values())
    budget_count = sum(result.is_within_budget for result in results.values())
    env_count = len({result.env for result in results.values()})
    print(
        f"{pass_count} of {member_count} members ({anchor_count} of them anchors) meet the floor on "
        f"{arguments.episodes} new episodes, over {len(results)} runs in {env_count} environments."
    )
    print(f"{budget_count} of {len(results)} runs spent at most 20% or 8 s on selection and the report.")
    is_passed = member_count > 0 and pass_count >= MIN_PASS_FRACTION * member_count and budget_count == len(results)
    return 0 if is_passed else 1


if __name__ == "__main__":
    raise SystemExit(main())
