"""DUPLEX on MuJoCo locomotion tasks."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from jaxtyping import Float

from manyways.api import adapt, compare, evaluate
from manyways.experiments.experiment import (
    RETURN,
    SECONDS,
    TRACEABILITY,
    Claim,
    Experiment,
    Families,
    Row,
    Table,
    make_variants,
)
from manyways.policy.family import Family
from manyways.storage.run_directory import RunDirectory

DIVERSITY_SCORE = "Diversity score"
IN_RANGE_CONTEXTS = {"walking": {"task": 0}, "jumping": {"task": 1}}

_GAIT_EPISODES = 12
_RETURN_THRESHOLD = 3000
_ACTUATOR_COUNT = 6
_WEAKENED_STRENGTH = 0.5


def _measure_gaits(family: Family) -> Row:
    evaluation = evaluate(family, episodes=_GAIT_EPISODES)
    gymnasium_evaluation = evaluate(family, episodes=_GAIT_EPISODES, env="Walker2d-v5", features=[0])
    returns = np.array([member.mean_return for member in evaluation.latents])
    anchor_return = returns[0]  # a finite family's first latent is its anchor
    diversity = evaluation.diversity
    return {
        "Anchor": anchor_return,
        "Worst member, % of it": 100 * returns.min() / anchor_return,
        "Mean": returns.mean(),
        "Mean on Walker2d-v5": gymnasium_evaluation.mean_return,
        "Nearest / within": diversity.nearest_distance / diversity.within_distance if diversity else math.nan,
        TRACEABILITY: 100 * diversity.traceability if diversity else math.nan,
        f"Seconds until all pass {_RETURN_THRESHOLD:,}": _get_seconds_to_threshold(family),
        SECONDS: family.summary["seconds"],
    }


def _get_seconds_to_threshold(family: Family) -> float:
    run_directory = RunDirectory.from_family(family)
    metrics_log = run_directory.read_log() if run_directory else []
    seconds = (record["seconds"] for record in metrics_log if record.get("worst_return", 0) >= _RETURN_THRESHOLD)
    return next(seconds, math.nan)


def _measure_weakened_returns(family: Family) -> Float[np.ndarray, " actuators"]:
    """Return the adapted member's return with each actuator weakened in turn."""
    adaptations = [
        adapt(family, budget=20, episodes=8, randomize={f"strength_{index}": _WEAKENED_STRENGTH})
        for index in range(_ACTUATOR_COUNT)
    ]
    return np.array([adaptation.winner.mean_return for adaptation in adaptations])


def _measure_walker(families: Families) -> Table:
    return_ratios = _measure_weakened_returns(families["DUPLEX"]) / _measure_weakened_returns(families["plain"])
    return {
        "DUPLEX": _measure_gaits(families["DUPLEX"]) | {"Weakened, times plain": float(np.median(return_ratios))},
        "plain": _measure_gaits(families["plain"]),
    }


def _measure_contexts(families: Families, contexts: Mapping[str, Mapping[str, float]]) -> Table:
    evaluations = compare(list(families.values()), episodes=8, grid=list(contexts.values()))
    return {
        f"{label}, {context_name}": {
            RETURN: evaluation.mean_return,
            "Above the floor, %": 100 * evaluation.meeting_floor,
            DIVERSITY_SCORE: evaluation.diversity.score if evaluation.diversity else 0,
        }
        for (label, context_name), evaluation in zip(itertools.product(families, contexts), evaluations, strict=True)
    }


def duplex_outperforms_domino(table: Table, context_names: Sequence[str], score_ratio: float = 1) -> bool:
    """Whether DUPLEX exceeds `score_ratio` times DOMiNO's diversity score at no lower return, over `context_names`."""

    def sum_column(label: str, column: str) -> float:
        return sum(table[f"{label}, {context_name}"][column] for context_name in context_names)

    is_more_diverse = sum_column("DUPLEX", DIVERSITY_SCORE) > score_ratio * sum_column("DOMiNO", DIVERSITY_SCORE)
    return is_more_diverse and sum_column("DUPLEX", RETURN) >= sum_column("DOMiNO", RETURN)


def _make_multitask_experiment(robot: str, low_gravity: float, high_gravity: float, low_ceiling: float) -> Experiment:
    out_of_range_contexts: dict[str, dict[str, float]] = {
        "walking, light": {"task": 0, "gravity": low_gravity},
        "walking, heavy": {"task": 0, "gravity": high_gravity},
        "walking, low ceiling": {"task": 0, "ceiling": low_ceiling},
        "jumping, light": {"task": 1, "gravity": low_gravity},
        "jumping, heavy": {"task": 1, "gravity": high_gravity},
    }
    return Experiment(
        question=f"Does one `{robot}` family both walk and jump in different styles, inside and outside its training "
        "range?",
        protocol=f"Eight episodes per member. Light and heavy are gravities of {low_gravity} and {high_gravity}; the "
        f"low ceiling is {low_ceiling} m.",
        runs=make_variants(
            {"env": f"{robot}/both"},
            {"DUPLEX": {"method": "duplex"}, "DOMiNO": {"method": "domino"}, "plain": {"method": "plain"}},
        ),
        measure=partial(_measure_contexts, contexts={**IN_RANGE_CONTEXTS, **out_of_range_contexts}),
        claims=(
            Claim(
                "DUPLEX",
                "More diverse than DOMiNO at no lower return, in range",
                partial(duplex_outperforms_domino, context_names=list(IN_RANGE_CONTEXTS)),
            ),
            Claim(
                "DUPLEX",
                "The same out of range",
                partial(duplex_outperforms_domino, context_names=list(out_of_range_contexts)),
            ),
        ),
    )


EXPERIMENTS = {
    "walker": Experiment(
        question="Are five Walker2d gaits good, distinct, and useful when an actuator weakens?",
        protocol="12 episodes per member. Seconds are for one core. Weakened is the median, over each actuator in turn "
        "at half strength, of the return of the member that a search of 20 episodes finds.",
        runs=make_variants({"env": "walker2d"}, {"DUPLEX": {}, "plain": {"method": "plain"}}),
        measure=_measure_walker,
    ),
    "walker2d-both": _make_multitask_experiment("walker2d", low_gravity=4.05, high_gravity=18.25, low_ceiling=0.96),
    "ant-both": _make_multitask_experiment("ant", low_gravity=4.05, high_gravity=17.5, low_ceiling=0.64),
}
