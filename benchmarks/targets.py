"""Check the stored experiment results against this project's own targets, seed by seed. Trains nothing.

    python benchmarks/targets.py [--results DIR]

The papers' claims are on the results page; these thresholds are not from the papers.
"""

import argparse
import itertools
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from manyways.experiments.adap_toy_tasks import LEFT_ALGORITHM_2, RIGHT_ALGORITHM_2, get_position_range
from manyways.experiments.experiment import RETURN, SECONDS, TRACEABILITY, Table
from manyways.experiments.farmworld import SPECIALIZATION
from manyways.experiments.locomotion import IN_RANGE_CONTEXTS, duplex_outperforms_domino
from manyways.experiments.point import GOOD_ROUTE_COUNT
from manyways.experiments.quality_threshold import ENV_METHOD_PAIRS, FLOORS, IDENTIFICATION_ACCURACY
from manyways.experiments.results import Result, format_markdown_table
from manyways.experiments.runner import EXPERIMENTS
from manyways.experiments.soccer import OPTIMAL_SCORES, sum_bot_scores

CARTPOLE_SOLVED_RETURN = 475
Target = tuple[str, Callable[[Table], bool]]  # a description, and whether one seed meets it


class Bounds(NamedTuple):
    """A predicate: `low <= value <= high` in `column`, for the row `label` or, if that is None, for every row."""

    label: str | None
    column: str
    low: float = -math.inf
    high: float = math.inf

    def __call__(self, table: Table) -> bool:
        rows = table.values() if self.label is None else [table[self.label]]
        return all(self.low <= row[self.column] <= self.high for row in rows)


def cartpole_search_matches_algorithm_2(table: Table) -> bool:
    row = table["ADAP"]
    return get_position_range(row) >= row[RIGHT_ALGORITHM_2] - row[LEFT_ALGORITHM_2]


def farmworld_search_matches_algorithm_2(table: Table) -> bool:
    return sum(table["ADAP, 50 episodes"].values()) >= sum(table["ADAP, Algorithm 2"].values())


def soccer_search_matches_algorithm_2(table: Table) -> bool:
    return sum_bot_scores(table["ADAP, 15 trials"]) >= sum_bot_scores(table["ADAP, Algorithm 2"])


def niche_return_exceeds_plain(table: Table) -> bool:
    return table["ADAP"][RETURN] >= 1.08 * table["plain"][RETURN]


def soccer_scores_are_near_optimal(table: Table) -> bool:
    return all(table["ADAP"][bot] >= 80 for bot in OPTIMAL_SCORES)


def adap_beats_rule_based_bot(table: Table) -> bool:
    return table["ADAP"]["rule-based"] > 0


def finisher_triples_anchor_slip(table: Table) -> bool:
    return table["DUPLEX"]["Most slip of a finisher"] >= 3 * table["DUPLEX"]["Anchor's slip, degrees"]


def contact_reaches_reference(table: Table) -> bool:
    return table["DUPLEX"]["Most contact"] >= table["DUPLEX"]["Reference driver's"]


def all_members_are_confirmed(table: Table) -> bool:
    return all(row["Confirmed"] == row["Members"] for row in table.values())


def selection_overhead_is_small(table: Table) -> bool:
    return all(row["Choosing, s"] <= max(20, 0.15 * row["Training, s"]) for row in table.values())


def diversity_rises_as_floor_falls(table: Table, env: str, method: str) -> bool:
    distances = [table[f"{env}, {method}, {floor}"]["Nearest distance"] for floor in FLOORS]
    return all(previous < current for previous, current in itertools.pairwise(distances))


def duplex_beats_random_policy(table: Table) -> bool:
    return table["DUPLEX"]["Latents"] > table["DUPLEX"]["Random policy"] + 3


SEARCH_DESCRIPTION = "The default search matches Algorithm 2 with a quarter of the budget"
POINT_TARGETS: list[Target] = [
    ("Three good routes or more", Bounds("DUPLEX", GOOD_ROUTE_COUNT, low=3)),
    ("No member takes the mud route", Bounds("DUPLEX", "In the mud", high=0)),
]
MULTITASK_TARGETS: list[Target] = [
    (
        "Twice DOMiNO's diversity score at no lower return, in range",
        partial(duplex_outperforms_domino, context_names=list(IN_RANGE_CONTEXTS), score_ratio=2),
    )
]
MEMBER_TARGETS: list[Target] = [
    ("Four members or more, in every row", Bounds(None, "Members", low=4)),
    ("Every member is confirmed, in every row", all_members_are_confirmed),
    ("90% of latents meet the floor, in every row", Bounds(None, "Latents, %", low=90)),
]
DEFAULTS_TARGETS: list[Target] = [
    *MEMBER_TARGETS,
    ("An identification accuracy of 80%, in every row", Bounds(None, IDENTIFICATION_ACCURACY, low=80)),
    ("The anchor reaches 0.95 of plain, in every row", Bounds(None, "Anchor on plain's scale", low=0.95)),
    ("Selection adds at most 15% or 20 s, in every row", selection_overhead_is_small),
]
TARGETS: dict[str, list[Target]] = {
    "cartpole": [(SEARCH_DESCRIPTION, cartpole_search_matches_algorithm_2)],
    "niche": [
        ("Specialization of 0.85", Bounds("ADAP", SPECIALIZATION, low=0.85)),
        ("35 to 65% on each food", Bounds("ADAP", "On chickens, %", low=35, high=65)),
        ("1.08 times plain's return", niche_return_exceeds_plain),
        ("At most three minutes per run", Bounds("ADAP", SECONDS, high=180)),
    ],
    "ablations": [(SEARCH_DESCRIPTION, farmworld_search_matches_algorithm_2)],
    "hunter": [
        ("A member eats at least 75% chicken", Bounds("DUPLEX", "Most chicken, %", low=75)),
        ("A member eats at most 25% chicken", Bounds("DUPLEX", "Least chicken, %", high=25)),
    ],
    "soccer": [
        ("80% of the optimal score against each bot", soccer_scores_are_near_optimal),
        ("A positive score against rule-based", adap_beats_rule_based_bot),
        (SEARCH_DESCRIPTION, soccer_search_matches_algorithm_2),
    ],
    "point-ppo": POINT_TARGETS,
    "point-sac": POINT_TARGETS,
    "walker": [
        ("The anchor's return is 4,500", Bounds("DUPLEX", "Anchor", low=4500)),
        ("Every member has 80% of the anchor's return", Bounds("DUPLEX", "Worst member, % of it", low=80)),
        ("Members are five times as far apart as episodes", Bounds("DUPLEX", "Nearest / within", low=5)),
        ("Traceability of 90%", Bounds("DUPLEX", TRACEABILITY, low=90)),
        ("1.5 times plain's return with a weakened actuator", Bounds("DUPLEX", "Weakened, times plain", low=1.5)),
    ],
    "walker2d-both": MULTITASK_TARGETS,
    "ant-both": MULTITASK_TARGETS,
    "racing": [
        ("All lap times are within 3% of the anchor's", Bounds("DUPLEX", "Slowest, % longer", high=3)),
        ("Four members finish on a new track", Bounds("DUPLEX", "On a new track", low=4)),
        ("Four members finish with less grip", Bounds("DUPLEX", "With less grip", low=4)),
    ],
    "drift": [("A member finishes with three times the anchor's slip", finisher_triples_anchor_slip)],
    "traffic": [
        ("A member is in contact at most 2% of the time", Bounds("DUPLEX", "Least contact, % of time", high=2)),
        ("A member is in contact as often as the reference controller", contact_reaches_reference),
        ("All members overtake", Bounds("DUPLEX", "Fewest cars passed", low=1)),
    ],
    "defaults": DEFAULTS_TARGETS,
    "defaults-gymnasium": DEFAULTS_TARGETS,
    "reward-scale": [*MEMBER_TARGETS, ("Traceability of 80%, in every row", Bounds(None, TRACEABILITY, low=80))],
    "floors": [
        (
            f"Diversity rises with each lower floor on {env} with {method}",
            partial(diversity_rises_as_floor_falls, env=env, method=method),
        )
        for env, method in ENV_METHOD_PAIRS
    ],
    "spread": [
        ("The return exceeds a random policy's by 3", duplex_beats_random_policy),
        ("Two members or more, with a traceability of 80%", Bounds("DUPLEX", TRACEABILITY, low=80)),
    ],
    "history": [
        ("Solved with history", Bounds("history = 4", "Anchor", low=CARTPOLE_SOLVED_RETURN)),
        ("Not solved without history", Bounds("none", "Anchor", high=CARTPOLE_SOLVED_RETURN)),
        ("Solved by the exported file", Bounds("history = 4", "Exported anchor", low=CARTPOLE_SOLVED_RETURN)),
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=Path(__file__).parent.parent / "docs/results", metavar="DIR")
    results_directory = parser.parse_args().results
    if not results_directory.is_dir():
        parser.error(f"--results must be a directory; got {results_directory}")
    rows = []
    for name, targets in TARGETS.items():
        result = Result.load(results_directory, name, EXPERIMENTS[name])
        rows += [[name, description, result.format_verdict(predicate)] for description, predicate in targets]
    print(format_markdown_table(["Experiment", "Target", "Verdict (seeds)"], rows))


if __name__ == "__main__":
    main()
