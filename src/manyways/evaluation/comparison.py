"""Return, quality and diversity of one or more families, on a shared feature scale and floor."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from manyways.evaluation.distinct_subset import select_distinct_subset
from manyways.evaluation.diversity import Diversity, compute_diversity_metrics, compute_feature_scale
from manyways.evaluation.episode_data import EvaluationData
from manyways.evaluation.floor_evidence import compute_floor_evidence, explain_rejection, find_worst_shortfall
from manyways.evaluation.separation import (
    FeatureResolution,
    compute_feature_resolution,
    compute_separation,
    get_default_identification_episodes,
)
from manyways.evaluation.statistics import build_member, compute_ci_half_width
from manyways.evaluation.traits import describe_traits
from manyways.evaluation.verdict import MemberVerdict, Verdict, build_verdict, collect_success_rates, get_floor
from manyways.policy.family import Family, Member


@dataclass(frozen=True)
class Evaluation:
    """The result of `manyways.evaluate`, and of `manyways.compare` for each run."""

    env: str
    context: dict[str, float]  # the contexts that the user fixed at one value
    episodes: int  # per latent
    floor: float
    learned: bool  # whether the anchor's return is significantly higher than a random policy's
    random_return: float
    anchor_return: float | None
    mean_return: float  # over `latents`
    margin: float  # half-width of the 95% confidence interval of `mean_return`
    latents: list[Member]  # the sampled latents, or all latents of a finite family
    meeting_floor: float  # the fraction of `latents` that meet the floor
    diversity: Diversity | None  # of the `latents` that meet the floor
    members: dict[str, Member]
    member_diversity: Diversity | None  # of the `members` that meet the floor
    notes: list[str]
    verdict: Verdict

    def as_json(self) -> dict[str, Any]:
        latents = [member.as_json() for member in self.latents]
        members = {name: member.as_json() for name, member in self.members.items()}
        return asdict(self) | {"latents": latents, "members": members, "verdict": self.verdict.as_json()}


def compare_evaluations(
    runs: Sequence[tuple[Family, EvaluationData]],
    floor: float | None = None,
    identification_episodes: int | None = None,
    repeats_selection: Sequence[bool] | None = None,
) -> list[Evaluation]:
    """Summarize all `runs` with one feature scale and one `floor` (default: the lowest of the families' floors).

    Args:
        repeats_selection: for each run, whether its episodes ran as those of its member selection did. If so, the
            stored verdict, which rests on more episodes, holds unless these episodes contradict it.
    """
    if floor is None:
        floor = min(get_floor(family) for family, _ in runs)
    feature_scale = compute_feature_scale(*(data.episodes.select(data.sampled_indices) for _, data in runs))
    evaluations = []
    for (family, data), is_repeat in zip(runs, repeats_selection or [False] * len(runs), strict=True):
        resolution = compute_feature_resolution([data.episodes], None)
        verdict = _assess_members(family, data, resolution, floor, identification_episodes, is_repeat)
        evaluations.append(_summarize_evaluation(family, data, feature_scale, resolution, verdict))
    return evaluations


def list_config_differences(families: Sequence[Family]) -> list[str]:
    """Return one note for each training setting, other than the method, that differs between `families`."""
    settings: dict[str, set[object]] = {
        "environments": {family.config["env"] for family in families},
        "learners": {family.config["learner"] for family in families},
        "network widths": {family.policy.spec.network.width for family in families},
        "floors": {family.config["quality"] for family in families},
        "numbers of steps": {f"{family.summary['steps']:.2g}" for family in families},
        "latent spaces": {_describe_latent_space(family) for family in families},
    }
    return [
        f"The runs have different {name}: {', '.join(sorted(map(str, values)))}."
        for name, values in settings.items()
        if len(values) > 1
    ]


def _describe_latent_space(family: Family) -> str:
    return f"{family.latents.size} members" if family.latents.is_finite else "continuous"


def _assess_members(
    family: Family,
    data: EvaluationData,
    resolution: FeatureResolution,
    floor: float,
    identification_episodes: int | None,
    repeats_selection: bool,
) -> Verdict:
    """Return the verdict on the members, by the tests of member selection. Its success rates are not set."""
    stored = build_verdict(family)
    uses_stored = repeats_selection and stored.learned and floor == stored.floor
    uses_stored = uses_stored and identification_episodes in (None, stored.identification_episodes)
    if not data.reference.learned:
        undefined = dict.fromkeys(family.members, MemberVerdict("undecided", "its quality is undefined"))
        return stored if uses_stored else Verdict(False, floor, undefined)

    indices = data.get_member_indices(family)
    worst_shortfall = find_worst_shortfall(list(data.episodes.returns))
    verdicts = dict.fromkeys(family.members, MemberVerdict("unmeasured", "not measured"))
    for name, index in indices.items():
        evidence = compute_floor_evidence(data.episodes.returns[index], data.reference, floor, worst_shortfall)
        is_reference = np.array_equal(data.latents[index], np.asarray(family.anchor))
        if uses_stored and stored.members[name].meets_floor and not evidence.misses_floor:
            verdicts[name] = stored.members[name]
        elif evidence.meets_floor or is_reference:
            verdicts[name] = MemberVerdict("similar", "meets the floor, but is not shown to differ from the others")
        else:
            verdicts[name] = MemberVerdict(*explain_rejection(evidence))
    if uses_stored:
        return replace(stored, members=verdicts)

    identification_episodes = identification_episodes or family.config.get("identification_episodes")
    identification_episodes = identification_episodes or get_default_identification_episodes(
        data.episodes.lengths.mean()
    )
    accuracy = None
    if names := [name for name, verdict in verdicts.items() if verdict.meets_floor]:
        features = data.episodes.features[[indices[name] for name in names]]
        separation = compute_separation(features, resolution, identification_episodes)
        positions = select_distinct_subset(separation, len(names), [])
        accuracy = separation.compute_accuracy(positions) if len(positions) > 1 else None
        verdicts |= {names[position]: MemberVerdict("confirmed", "meets the floor") for position in positions}
    return Verdict(True, floor, verdicts, identification_episodes=identification_episodes, traceability=accuracy)


def _summarize_evaluation(
    family: Family,
    data: EvaluationData,
    feature_scale: Float[np.ndarray, " features"],
    resolution: FeatureResolution,
    verdict: Verdict,
) -> Evaluation:
    reference = data.reference
    feature_names = data.env_info.feature_names
    scaled_features = data.episodes.features / feature_scale
    meets_floor = _compute_floor_mask(data, verdict.floor)
    has_anchor = family.anchor is not None
    baseline_index = None if family.anchor is None else data.find_latent_index(family.anchor)
    if baseline_index is None:
        baseline_index = int(data.episodes.returns.mean(1).argmax())

    def build_latent_member(index: int) -> Member:
        episodes = data.episodes.select(index)
        baseline = data.episodes.features[baseline_index]
        traits = describe_traits(episodes.features, baseline, feature_names, resolution, has_anchor)
        return build_member(data.latents[index], episodes, reference, feature_names, traits)

    sampled_indices = data.sampled_indices.tolist()
    sampled_returns = data.episodes.returns[sampled_indices]
    indices_by_name = data.get_member_indices(family)
    members = {name: build_latent_member(index) for name, index in indices_by_name.items()}
    passing_member_indices = [
        index for name, index in indices_by_name.items() if meets_floor[index] or verdict.members[name].meets_floor
    ]
    # The start states are a random sample, and on a sphere so are the latents.
    start_half_width = compute_ci_half_width(sampled_returns.mean(0))
    latent_half_width = 0 if family.latents.is_finite else compute_ci_half_width(sampled_returns.mean(1))
    return Evaluation(
        env=data.env_info.env,
        context=data.env_info.fixed_context,
        episodes=sampled_returns.shape[1],
        floor=verdict.floor,
        learned=reference.learned,
        random_return=float(reference.random.mean()),
        anchor_return=None if family.anchor is None else float(reference.anchor.mean()),
        mean_return=float(sampled_returns.mean()),
        margin=float(np.hypot(start_half_width, latent_half_width)),
        latents=[build_latent_member(index) for index in sampled_indices],
        meeting_floor=float(meets_floor[sampled_indices].mean()),
        diversity=compute_diversity_metrics(
            scaled_features[[index for index in sampled_indices if meets_floor[index]]]
        ),
        members=members,
        member_diversity=compute_diversity_metrics(scaled_features[passing_member_indices]),
        notes=_collect_notes(family, data),
        verdict=replace(verdict, success_rates=collect_success_rates(members, verdict.members)),
    )


def _compute_floor_mask(data: EvaluationData, floor: float) -> Bool[np.ndarray, " latents"]:
    if not data.reference.learned:
        return np.zeros(len(data.latents), bool)
    return data.reference.compute_quality(data.episodes.returns) >= floor


def _collect_notes(family: Family, data: EvaluationData) -> list[str]:
    notes = []
    if not data.reference.learned:
        notes.append(
            "Nothing was learned: the return is not significantly higher than a random policy's, "
            "so quality is undefined."
        )
    elif family.anchor is None:
        notes.append("This family has no anchor, so quality is measured against its best latent.")
    time_limit = data.env_info.default_time_limit
    if time_limit and (data.episodes.lengths[data.sampled_indices] >= time_limit).any():
        notes.append(
            f"Some episodes were truncated at {time_limit:,} steps, the default time limit. Set max_steps to change it."
        )
    return notes
