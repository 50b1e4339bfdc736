"""Driving styles on `racing`, which substitutes for DUPLEX's Gran Turismo task and does not reproduce it."""

import numpy as np
from jaxtyping import Bool, Float

from manyways.evaluation.diversity import compute_feature_scale, compute_traceability
from manyways.experiments.experiment import (
    MEASUREMENT_SEED,
    SECONDS,
    TRACEABILITY,
    Claim,
    Experiment,
    Overrides,
    Row,
    Table,
    make_evaluator,
    make_variants,
    measure_each,
)
from manyways.experiments.race_simulation import RACE_COUNT, RaceResults, Races, simulate_races
from manyways.policy.family import Family

ANCHOR_LAP = "Anchor's lap, s"
REFERENCE_LAP = "Reference lap, s"

_ANCHOR_INDEX = 0
_TRAINING_TRACK = 0
_HELD_OUT_TRACK = 100
_LOW_GRIP_FACTOR = 0.8  # times the lowest grip of training
_MIN_FINISH_RATE = 0.8
_MIN_TRACEABILITY_PERCENT = 90
_METHOD_VARIANTS: dict[str, Overrides] = {"DUPLEX": {}, "DOMiNO": {"method": "domino"}}


def _simulate_family(family: Family, track: int = _TRAINING_TRACK, grip: float = 1.0) -> RaceResults:
    return simulate_races(family.policy, family.config["env"], track, grip)


def _compute_finisher_mask(members: Races) -> Bool[np.ndarray, " members"]:
    return np.asarray(members.finished.mean(-1) >= _MIN_FINISH_RATE)


def _compute_lap_seconds(races: Races) -> Float[np.ndarray, "*drivers"]:
    """Return each driver's mean best lap over the races that it finished, or NaN if it finished none."""
    finished_laps = np.ma.array(races.best_lap_seconds, mask=~races.finished)
    return np.ma.filled(finished_laps.mean(-1, keepdims=True), np.nan)[..., 0]


def _count_finishers(family: Family, training_results: RaceResults) -> Row:
    low_grip = _LOW_GRIP_FACTOR * dict(family.policy.spec.contexts)["grip"].low
    results = {
        "Finish": training_results,
        "With less grip": _simulate_family(family, grip=low_grip),
        "On a new track": _simulate_family(family, track=_HELD_OUT_TRACK),
    }
    return {column: int(_compute_finisher_mask(result.members).sum()) for column, result in results.items()}


def measure_racing_lines(family: Family) -> Row:
    results = _simulate_family(family)
    lap_seconds = _compute_lap_seconds(results.members)
    line_offsets = results.members.feature_means["line"].mean(1)
    with make_evaluator(family, env_args={"track": _TRAINING_TRACK}) as evaluator:
        episodes = evaluator.evaluate_latents(np.eye(family.latents.size), RACE_COUNT, MEASUREMENT_SEED)
    return {
        ANCHOR_LAP: lap_seconds[_ANCHOR_INDEX],
        REFERENCE_LAP: float(_compute_lap_seconds(results.reference)),
        "Slowest, % longer": 100 * (lap_seconds.max() / lap_seconds[_ANCHOR_INDEX] - 1),
        TRACEABILITY: 100 * compute_traceability(episodes.features / compute_feature_scale(episodes)),
        "Spread of lines": float(np.ptp(line_offsets)),
        **_count_finishers(family, results),
        SECONDS: family.summary["seconds"],
    }


def measure_drift(family: Family) -> Row:
    results = _simulate_family(family)
    lap_seconds = _compute_lap_seconds(results.members)
    slip_degrees = np.degrees(results.members.feature_means["slip"].mean(1))
    max_slip_index = np.where(_compute_finisher_mask(results.members), slip_degrees, 0).argmax()
    return {
        "Anchor's slip, degrees": slip_degrees[_ANCHOR_INDEX],
        "Most slip of a finisher": slip_degrees[max_slip_index],
        ANCHOR_LAP: lap_seconds[_ANCHOR_INDEX],
        "That member's lap, s": lap_seconds[max_slip_index],
        **_count_finishers(family, results),
    }


def measure_contact(family: Family) -> Row:
    results = _simulate_family(family)
    contact_percent = 100 * results.members.feature_means["contact"].mean(1)
    return {
        "Least contact, % of time": float(contact_percent.min()),
        "Most contact": float(contact_percent.max()),
        "Reference driver's": 100 * float(results.reference.feature_means["contact"].mean()),
        "Fewest cars passed": float(results.members.overtakes.mean(1).min()),
        **_count_finishers(family, results),
    }


def _anchor_beats_reference(table: Table) -> bool:
    return table["DUPLEX"][ANCHOR_LAP] < table["DUPLEX"][REFERENCE_LAP]


def _members_are_traceable(table: Table) -> bool:
    return table["DUPLEX"][TRACEABILITY] >= _MIN_TRACEABILITY_PERCENT


_FINISH_PROTOCOL = (
    "Finish counts the members, of five, that complete 80% of 32 races on the first training track. Less grip "
    "is 20% below the training range."
)

EXPERIMENTS = {
    "racing": Experiment(
        question="Are five drivers all fast, on different lines, and safe on a new track?",
        protocol=f"{_FINISH_PROTOCOL} A line is the mean offset from the centerline, in track half-widths. Seconds are "
        "for one core.",
        runs=make_variants({"env": "racing"}, _METHOD_VARIANTS | {"plain": {"method": "plain", "members": 5}}),
        measure=measure_each(measure_racing_lines),
        claims=(
            Claim("DUPLEX", "Drivers are competitive: the anchor beats the reference driver", _anchor_beats_reference),
            Claim("DUPLEX", "They are diverse: traceability of 90%", _members_are_traceable),
        ),
    ),
    "drift": Experiment(
        question="With a low floor and slip as the feature, does a member drift?",
        protocol=_FINISH_PROTOCOL,
        runs=make_variants({"env": "racing/drift"}, _METHOD_VARIANTS),
        measure=measure_each(measure_drift),
    ),
    "traffic": Experiment(
        question="With contact as the feature, do drivers range from cautious to aggressive?",
        protocol=_FINISH_PROTOCOL,
        runs=make_variants({"env": "racing/traffic"}, _METHOD_VARIANTS),
        measure=measure_each(measure_contact),
    ),
}
