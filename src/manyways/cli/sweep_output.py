"""Terminal output of `sweep`."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from manyways.cli.console import print_line, print_table
from manyways.core.formatting import format_number

if TYPE_CHECKING:
    from manyways.sweeps.grid import SweepGroup

_HEADERS_BY_SUMMARY_KEY = {"mean_return": "Return", "members": "Distinct members", "seconds": "Seconds"}


def print_sweep_summary(groups: Sequence[SweepGroup]) -> None:
    rows = [
        [
            group.name,
            f"{len(group.summaries)} of {len(group.runs)}",
            *(_format_mean_and_range(group, key) for key in _HEADERS_BY_SUMMARY_KEY),
        ]
        for group in groups
    ]
    print_table(["Group", "Finished", *_HEADERS_BY_SUMMARY_KEY.values()], rows)
    for group in groups:
        for run, message in group.failures.items():
            print_line(f"{run} failed: {message}")


def _format_mean_and_range(group: SweepGroup, key: str) -> str:
    values = [summary[key] for summary in group.summaries if summary.get(key) is not None]
    if not values:
        return "-"
    return f"{format_number(statistics.mean(values))} ({format_number(min(values))} to {format_number(max(values))})"
