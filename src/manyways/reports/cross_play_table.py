"""The stored cross-play results as the rows that the report and the terminal show."""

from typing import NamedTuple

from manyways.evaluation.cross_play import get_cross_play_indices
from manyways.policy.family import Family

_SATURATING_ADVANTAGE = 0.25  # the distance of a score from 1/2 at which a cell has its full color


class ScoreCell(NamedTuple):
    opponent: str
    text: str
    offset: float  # from -1 for a clear loss to 1 for a clear win


class CrossPlayRow(NamedTuple):
    name: str
    cells: list[ScoreCell]
    win_rate: str
    rating: str


def tabulate_cross_play(family: Family) -> list[CrossPlayRow]:
    """Return a row for each member that the family's table covers."""
    table = family.summary.get("cross_play")
    if table is None:
        return []
    indices = get_cross_play_indices(family)
    return [
        CrossPlayRow(
            name=name,
            cells=[_make_cell(opponent, table["scores"][row][column]) for opponent, column in indices.items()],
            win_rate=f"{table['win_rates'][row]:.0%}",
            rating=f"{round(table['ratings'][row]):,}" if table["ratings"] else "-",
        )
        for name, row in indices.items()
    ]


def _make_cell(opponent: str, score: float | None) -> ScoreCell:
    if score is None:
        return ScoreCell(opponent, "-", 0)
    return ScoreCell(opponent, f"{score:.0%}", min(max((score - 0.5) / _SATURATING_ADVANTAGE, -1), 1))
