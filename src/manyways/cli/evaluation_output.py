"""Terminal output of `eval` and `tournament`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from manyways.cli.console import print_line, print_table
from manyways.cli.member_output import format_reference_returns, print_members, print_verdict
from manyways.core.formatting import format_number

if TYPE_CHECKING:
    from manyways.evaluation.comparison import Evaluation
    from manyways.evaluation.diversity import Diversity
    from manyways.evaluation.tournament import Tournament

_DIVERSITY_HEADERS = ["Traceability", "Effective number", "Nearest", "Within", "Score"]


def print_evaluation(run: str, result: Evaluation) -> None:
    print_line(f"{run} on {result.env}, {result.episodes} episodes for each latent; ± gives 95% confidence intervals.")
    mean_return = format_number(result.mean_return, result.margin)
    references = format_reference_returns(result.random_return, result.anchor_return)
    print_line(f"Mean return of {len(result.latents)} latents: {mean_return}; {references}.")
    if result.learned:
        print_line(f"{result.meeting_floor:.0%} of these latents have a mean quality of at least {result.floor:g}.")
    print_members(result.members, result.verdict)
    if result.verdict.learned and result.members:
        print_verdict(result.verdict)
        print_line()
    if result.learned:
        rows = [
            ["members", *_format_diversity(result.member_diversity)],
            ["latents", *_format_diversity(result.diversity)],
        ]
        print_table(["Diversity above the floor, from one episode", *_DIVERSITY_HEADERS], rows)
    for note in result.notes:
        print_line(note)


def print_comparison(results: Sequence[tuple[str, Evaluation]]) -> None:
    """Print one row for each (run, evaluation) pair."""
    rows = [
        [
            " ".join([run, *(f"{name}={value:g}" for name, value in result.context.items())]),
            format_number(result.mean_return, result.margin),
            format_number(result.anchor_return),
            f"{result.meeting_floor:.0%} of {len(result.latents)}",
            *_format_diversity(result.diversity),
        ]
        for run, result in results
    ]
    _, first_result = results[0]
    print_table(["Run", "Return", "Anchor", f"Quality >= {first_result.floor:g}", *_DIVERSITY_HEADERS], rows)
    for note in dict.fromkeys(note for _, result in results for note in result.notes):
        print_line(note)


def print_tournament(runs: Sequence[str], result: Tournament) -> None:
    rows = [
        [
            f"{row + 1}  {run}",
            *("" if row == column else f"{score:+.3f}" for column, score in enumerate(scores)),
            f"{total:+.3f}",
        ]
        for row, (run, scores, total) in enumerate(zip(runs, result.scores, result.totals, strict=True))
    ]
    opponent_headers = [str(number) for number in range(1, len(runs) + 1)]
    print_table(["Return per game against", *opponent_headers, "Mean"], rows)


def _format_diversity(diversity: Diversity | None) -> list[str]:
    if diversity is None:
        return ["-"] * len(_DIVERSITY_HEADERS)
    metrics = (diversity.effective_members, diversity.nearest_distance, diversity.within_distance, diversity.score)
    return [f"{diversity.traceability:.0%} of {diversity.members}", *map(format_number, metrics)]
