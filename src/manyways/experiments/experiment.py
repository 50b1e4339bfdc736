"""The definition of an experiment, and helpers that the definitions share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Unpack

from manyways.api.env_overrides import EnvOverrides, build_task_with_overrides
from manyways.evaluation.evaluator import Evaluator
from manyways.policy.family import Family

# Row labels and column names are keys of the stored results, so renaming one needs a migration.
Row = dict[str, float]  # by column name; NaN where a metric is undefined
Table = Mapping[str, Row]  # one seed's rows, by label
Families = Mapping[str, Family]  # one seed's families, by run label
Overrides = Mapping[str, Any]  # config values, by dotted key

RETURN = "Return"
TRACEABILITY = "Traceability, %"
SECONDS = "Seconds"

MEASUREMENT_SEED = (0,)
# The stored results were measured with these values, and a new run has other defaults. A run ignores the tables of
# the methods and learners that it does not use.
PINNED_SETTINGS: Overrides = {
    "adap.axes": False,
    "ppo.max_kl": 0,
    "network.normalizer": "plain",
    "self_play.pool": 0,
    "observation_magnitudes": False,
}


class Claim(NamedTuple):
    paper: Literal["ADAP", "DUPLEX"]
    text: str
    predicate: Callable[[Table], bool]  # whether the claim holds for one seed


@dataclass(frozen=True)
class Experiment:
    question: str
    protocol: str  # how the metrics are measured, for the results page
    runs: Mapping[str, Overrides]  # by label; each is trained once per seed
    measure: Callable[[Families], Table]
    claims: tuple[Claim, ...] = ()
    follows_defaults: bool = False  # if true, `PINNED_SETTINGS` do not apply to the runs


def measure_each(measure_family: Callable[[Family], Row]) -> Callable[[Families], Table]:
    """Return a measurement function that gives one row per family."""

    def measure_families(families: Families) -> Table:
        return {label: measure_family(family) for label, family in families.items()}

    return measure_families


def make_variants(base: Overrides, variants: Mapping[str, Overrides]) -> dict[str, Overrides]:
    """Return, for each label in `variants`, `base` updated with that variant's overrides."""
    return {label: {**base, **overrides} for label, overrides in variants.items()}


def make_evaluator(family: Family, *other_families: Family, **overrides: Unpack[EnvOverrides]) -> Evaluator:
    """Return an evaluator on the environment of `family`, which has policy index 0; `other_families` follow."""
    task = build_task_with_overrides(family, overrides, "eval")
    return Evaluator(task, family.policy, *(other.policy for other in other_families))
