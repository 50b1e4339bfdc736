"""What a training callback receives."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from manyways.policy.family import Family

MetricsRow = Mapping[str, Any]  # one line of metrics.jsonl: numbers, and None for a mean over no episodes


class TrainingUpdate:
    """The argument of a callback, which is called about once a second and when training ends.

    Attributes:
        metrics: the row that is written to metrics.jsonl.
        team: the name of the team that the update is about, or None in a run without teams.
        stop_requested: whether `stop` has been called.
    """

    def __init__(self, metrics: MetricsRow, build_family: Callable[[], Family], team: str | None = None) -> None:
        self.metrics = metrics
        self.team = team
        self.stop_requested = False
        self._build_family = build_family

    @cached_property
    def family(self) -> Family:
        """The family at this update, built on first access. Members are selected only when training ends."""
        return self._build_family()

    def stop(self) -> None:
        """End training after this callback. The run selects members, saves and reports as usual, and can be resumed."""
        self.stop_requested = True


Callback = Callable[[TrainingUpdate], object]
