"""Terminal output about members: their table, a selection, and an adaptation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from manyways.cli.console import print_json, print_line, print_table
from manyways.core.formatting import format_number

if TYPE_CHECKING:
    from manyways.evaluation.adaptation import Adaptation
    from manyways.evaluation.verdict import Verdict
    from manyways.policy.family import Family, Member
    from manyways.policy.feature_map import FeatureMap

_MAX_LISTED_FEATURES = 16


def format_reference_returns(random_return: float, anchor_return: float | None) -> str:
    random_text = f"random policy: {format_number(random_return)}"
    return random_text if anchor_return is None else f"anchor: {format_number(anchor_return)}; {random_text}"


def print_members(members: Mapping[str, Member], verdict: Verdict) -> None:
    if not members:
        return
    has_success = any(member.success_rate is not None for member in members.values())
    rows = []
    for name, member in members.items():
        is_other_env = verdict.members[name].status == "other_env"
        label = f"{name} (in {member.measured_in or 'another environment'})" if is_other_env else name
        row = [label, format_number(member.mean_return, member.margin)]
        row.append(format_number(member.quality, member.quality_margin))
        if has_success:
            row.append("-" if member.success_rate is None else f"{member.success_rate:.0%}")
        rows.append([*row, member.traits])
    headers = ["Member", "Return", "Quality", *["Success"] * has_success, "Traits"]
    print_line()
    print_table(headers, rows, text_columns=(0, len(headers) - 1))
    print_line()


def print_verdict(verdict: Verdict) -> None:
    print_line(f"{verdict.headline}.")
    for statement in verdict.statements:
        print_line(statement)


def print_dropped_candidates(verdict: Verdict) -> None:
    rows = [
        [
            format_number(candidate["mean_return"], candidate["margin"]),
            format_number(candidate["quality"], candidate["quality_margin"]),
            f"{candidate['episodes']:,}",
            candidate["traits"],
            candidate["reason"],
        ]
        for candidate in verdict.candidates
        if not candidate["selected"]
    ]
    if rows:
        print_line()
        print_line("Candidates that were not selected:")
        print_table(["Return", "Quality", "Episodes", "Traits", "Reason"], rows, text_columns=(3, 4))


def build_family_json(family: Family) -> dict[str, object]:
    from manyways.evaluation.verdict import build_verdict

    members = {name: member.as_json() for name, member in family.members.items()}
    summary = {key: value for key, value in family.summary.items() if key != "candidates"}  # the verdict lists them
    document = {"run": family.source_path, **summary, "members": members, "verdict": build_verdict(family).as_json()}
    if feature_map := family.feature_map:
        document |= {"feature_ranges": feature_map.ranges, "unmoved_features": feature_map.unmoved_features}
    return document


def print_family_json(family: Family) -> None:
    print_json(build_family_json(family))


def get_named_feature_map(family: Family) -> FeatureMap | None:
    """Return the family's feature map, unless its features are the unnamed entries of the observation."""
    feature_map = family.feature_map
    if feature_map is None or family.config["features"]:
        return feature_map
    is_unnamed = len(feature_map.ranges) > _MAX_LISTED_FEATURES or any("[" in name for name in feature_map.ranges)
    return None if is_unnamed else feature_map


def print_feature_ranges(family: Family) -> None:
    """Print the ranges of the features, if the user or the environment named them."""
    feature_map = get_named_feature_map(family)
    if feature_map is None:
        return
    anchor_features = feature_map.predict_features(feature_map.model.space.anchor)
    rows = [
        [
            name,
            f"{low:g}",
            f"{anchor_features[name]:.3g}",
            f"{high:g}",
            "did not move" if name in feature_map.unmoved_features else "",
        ]
        for name, (low, high) in feature_map.ranges.items()
    ]
    print_line()
    print_line(f"Mean features that `manyways target` can request at a quality of {feature_map.model.floor:g}:")
    print_table(["Feature", "Lowest", "Anchor", "Highest", ""], rows, text_columns=(0, 4))


def print_selection(family: Family) -> None:
    from manyways.evaluation.verdict import build_verdict

    summary = family.summary
    verdict = build_verdict(family)
    if verdict.learned is not None:
        references = format_reference_returns(summary["random_return"], summary["anchor_return"])
        print_line(f"Mean return of the latents: {format_number(summary['mean_return'])}; {references}.")
    print_members(family.members, verdict)
    print_verdict(verdict)
    if verdict.learned:
        print_dropped_candidates(verdict)
        print_feature_ranges(family)


def print_adaptation(name: str, result: Adaptation) -> None:
    winner = result.winner
    rows = [
        [f"{name} (best latent)", format_number(winner.mean_return, winner.margin)],
        ["random latent", format_number(result.typical_return, result.typical_margin)],
    ]
    if result.anchor_return is not None:
        rows.append(["anchor", format_number(result.anchor_return)])
    rows.append(["random policy", format_number(result.random_return)])
    print_line(f"After {result.trials} trials on {result.env}, evaluated on {winner.episodes} held-out episodes:")
    print_table(["", "Return"], rows)
    print_line(f"The best latent is stored as the member {name!r}.")
