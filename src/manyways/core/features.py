"""Feature definitions: how a number for a whole episode follows from the values of its steps."""

import functools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar, cast

import numpy as np
from jaxtyping import Array, Float

from manyways.core.errors import InputError
from manyways.core.transition import FeatureAggregation

FeatureSource = str | int  # a name that the environment declares, or an observation index
FeatureFunctionName = Literal["mean", "magnitude", "total", "final", "share", "duration"]
_ArrayT = TypeVar("_ArrayT", Array, np.ndarray)

_EXPRESSION = re.compile(
    r"(?:(?P<label>[^=()]+)=)?\s*(?P<function>mean|magnitude|total|final|share|duration)\s*\((?P<sources>.*)\)"
)
_SOURCE_COUNTS = {"share": (2, 64), "duration": (0, 0)}  # the other functions take one


@dataclass(frozen=True)
class Feature:
    """One feature of an episode.

    mean(x): the mean over its steps. magnitude(x): the mean of |x|. total(x): the sum. final(x): the last value.
    share(x, y, ...): total(x) / (total(x) + total(y) + ...). duration(): the number of steps.
    """

    name: str
    function: FeatureFunctionName
    sources: tuple[FeatureSource, ...]

    @property
    def aggregation(self) -> FeatureAggregation:
        if self.function in ("mean", "magnitude"):
            return "mean"
        return "total" if self.function in ("total", "duration") else "ratio"

    def compute_step_terms(
        self, read_source: Callable[[FeatureSource], Float[_ArrayT, "*batch"]], ended: Float[_ArrayT, "*batch"]
    ) -> tuple[Float[_ArrayT, "*batch"], Float[_ArrayT, "*batch"]]:
        """Return each step's value and weight. The episode's feature is sum(value) / sum(weight)."""
        ones = ended * 0 + 1
        if self.function == "duration":
            return ones, ended
        value, *others = map(read_source, self.sources)
        if self.function == "share":
            return value, functools.reduce(operator.add, others, value)
        if self.function == "final":
            return value * ended, ended
        if self.function == "magnitude":
            return abs(value), ones
        return value, (ended if self.function == "total" else ones)


def parse_feature_expression(text: str) -> Feature | None:
    """Parse "[label=]function(source, ...)". Return None if `text` is not of this form, as a plain name is not."""
    match = _EXPRESSION.fullmatch(text.strip())
    if match is None:
        return None
    function = cast(FeatureFunctionName, match["function"])
    tokens = [token.strip() for token in match["sources"].split(",")] if match["sources"].strip() else []
    min_count, max_count = _SOURCE_COUNTS.get(function, (1, 1))
    if not min_count <= len(tokens) <= max_count or not all(tokens):
        expected = min_count if min_count == max_count else f"{min_count} to {max_count}"
        raise InputError(f"The feature {text!r} is invalid: {function}() takes {expected} names; got {tokens}.")
    sources = tuple(int(token) if re.fullmatch(r"-?\d+", token) else token for token in tokens)
    name = (match["label"] or "").strip() or f"{function}({','.join(tokens)})"
    return Feature(name, function, sources)
