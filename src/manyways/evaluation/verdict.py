"""What is known about a family's members. The terminal, the report, `eval` and the export all state this verdict."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from manyways.evaluation.cross_play import get_cross_play_indices
from manyways.evaluation.statistics import DEFAULT_FLOOR
from manyways.policy.family import Family, Member
from manyways.storage.headers import Candidate, MemberStatus

_ADAPTED_TRAITS_PREFIX = "found for "  # how files without `measured_in` mark an adapted member
_MIN_STORED_TRACEABILITY = 0.85  # what selection required in files without candidates


@dataclass(frozen=True)
class MemberVerdict:
    status: MemberStatus
    reason: str

    @property
    def meets_floor(self) -> bool:
        return self.status in ("confirmed", "similar")


@dataclass(frozen=True)
class Verdict:
    """Only "confirmed" members count as distinct, and only those and "similar" ones as meeting the floor."""

    learned: bool | None  # None if nothing has been measured
    floor: float
    members: dict[str, MemberVerdict]
    requested_count: int = 0
    identification_episodes: int | None = None
    traceability: float | None = None  # the accuracy of identifying a member from `identification_episodes`
    success_rates: dict[str, float] = field(default_factory=dict)
    win_rates: dict[str, float] = field(default_factory=dict)  # against the random policy, in a competitive game
    ratings: dict[str, float] = field(default_factory=dict)  # Elo; the random policy has 0
    other_env: str | None = None  # the environment that the verdict is about, if it is not the one of training
    candidates: list[Candidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    member_latents: dict[str, list[float]] = field(default_factory=dict)

    @property
    def distinct_count(self) -> int:
        return sum(member.status == "confirmed" for member in self.members.values())

    @property
    def headline(self) -> str:
        location = f" in {self.other_env}" if self.other_env else ""
        floor = f"the quality floor of {self.floor:g}{location}"
        if self.learned is None:
            return "No members have been selected or measured"
        if not self.learned:
            return f"Nothing was learned{location}"
        if self.distinct_count > 1:
            return f"{self.distinct_count} distinct members meet {floor}"
        passing_count = sum(member.meets_floor for member in self.members.values())
        if passing_count > 1:
            return f"{passing_count} members meet {floor}, but they are not shown to differ"
        return f"One member meets {floor}" if passing_count else f"No member is shown to meet {floor}"

    @property
    def statements(self) -> list[str]:
        """Sentences that qualify the headline."""
        if self.learned is False:
            return ["The return is not significantly higher than a random policy's, so quality is undefined."]
        statements = []
        if self.distinct_count > 1 and self.traceability is not None:
            count = self.identification_episodes
            episodes = "one episode" if count == 1 else f"{count} episodes"
            accuracy = "over 99%" if self.traceability > 0.99 else f"{self.traceability:.0%}"
            statements.append(f"A member is identified from {episodes} with an accuracy of {accuracy}.")
        if rates := self.success_rates.values():
            statements.append(f"The members succeed in {_format_range(rates, '.0%')} of their episodes.")
        if rates := self.win_rates.values():
            statements.append(f"The members win {_format_range(rates, '.0%')} of their games against a random policy.")
        if ratings := self.ratings.values():
            statements.append(f"Their Elo rating is {_format_range(ratings, ',.0f')}, where the random policy has 0.")
        names_by_reason = defaultdict(list)
        for name, member in self.members.items():
            if member.status != "confirmed":
                names_by_reason[member.reason].append(name)
        statements += [f"{', '.join(names)}: {reason}." for reason, names in names_by_reason.items()]
        return statements + self.notes

    def get_candidate_name(self, candidate: Candidate) -> str | None:
        """Return the name of the member that has the candidate's latent, if there is one."""
        return next((name for name, latent in self.member_latents.items() if latent == candidate["latent"]), None)

    def as_json(self) -> dict[str, Any]:
        return {
            "headline": self.headline,
            "statements": self.statements,
            "learned": self.learned,
            "floor": self.floor,
            "requested_count": self.requested_count,
            "distinct_count": self.distinct_count,
            "identification_episodes": self.identification_episodes,
            "traceability": self.traceability,
            "success_rates": self.success_rates,
            "win_rates": self.win_rates,
            "ratings": self.ratings,
            "members": {
                name: {"status": member.status, "reason": member.reason, "meets_floor": member.meets_floor}
                for name, member in self.members.items()
            },
            "candidates": [{"name": self.get_candidate_name(candidate), **candidate} for candidate in self.candidates],
        }


def _format_range(values: Collection[float], number_format: str) -> str:
    return " to ".join(dict.fromkeys(format(value, number_format) for value in (min(values), max(values))))


def get_floor(family: Family) -> float:
    """Return the floor of the last selection, or else that of training."""
    return family.summary.get("floor", family.config.get("quality") or DEFAULT_FLOOR)


def build_verdict(family: Family) -> Verdict:
    """Assess the family's present members by their stored results. No episode is run."""
    summary = family.summary
    floor = get_floor(family)
    members: dict[str, MemberVerdict] = {}
    first_names: dict[bytes, str] = {}
    for name, member in family.members.items():
        members[name] = _assess_stored_member(family, member, floor)
        if members[name].meets_floor and (first_name := first_names.setdefault(member.latent.tobytes(), name)) != name:
            members[name] = MemberVerdict("similar", f"meets the floor, but has the same latent as {first_name}")
    stored_traceability = (summary.get("diversity") or {}).get("traceability")
    table = None if summary.get("selected_in") else summary.get("cross_play")
    table_indices = get_cross_play_indices(family)
    return Verdict(
        learned=summary.get("learned"),
        floor=floor,
        members=members,
        requested_count=summary.get("asked", 0),
        identification_episodes=summary.get("identification_episodes", 1 if "learned" in summary else None),
        traceability=summary.get("identification_accuracy", stored_traceability),
        success_rates=collect_success_rates(family.members, members),
        win_rates={name: table["win_rates"][index] for name, index in table_indices.items()} if table else {},
        ratings={name: table["ratings"][index] for name, index in table_indices.items()}
        if table and table["ratings"]
        else {},
        other_env=summary.get("selected_in"),
        candidates=summary.get("candidates", []),
        notes=_collect_notes(family),
        member_latents={name: member.latent.tolist() for name, member in family.members.items()},
    )


def assess_quality(member: Member, floor: float) -> MemberVerdict:
    """Assess a member that was not compared with the others, by the confidence interval of its quality."""
    if not member.episodes:
        return MemberVerdict("unmeasured", "not measured")
    if member.quality is None or member.quality_margin is None:
        return MemberVerdict("undecided", "its quality is undefined")
    if member.quality - member.quality_margin >= floor:
        return MemberVerdict("similar", "meets the floor, but was not compared with the other members")
    if member.quality + member.quality_margin < floor:
        return MemberVerdict("below_floor", "below the floor")
    return MemberVerdict("undecided", f"{member.episodes:,} episodes do not show that it meets the floor")


def collect_success_rates(members: Mapping[str, Member], verdicts: Mapping[str, MemberVerdict]) -> dict[str, float]:
    return {
        name: member.success_rate
        for name, member in members.items()
        if member.success_rate is not None and verdicts[name].status != "other_env"
    }


def _assess_stored_member(family: Family, member: Member, floor: float) -> MemberVerdict:
    summary = family.summary
    measured_in = member.measured_in
    if "candidates" not in summary and member.traits.startswith(_ADAPTED_TRAITS_PREFIX):
        measured_in = measured_in or member.traits.removeprefix(_ADAPTED_TRAITS_PREFIX)
    if member.episodes and measured_in != summary.get("selected_in"):
        return MemberVerdict("other_env", f"measured in {measured_in or 'the environment of training'} only")
    if candidate := _find_candidate(summary.get("candidates", []), member.latent):
        return MemberVerdict(candidate["status"], candidate["reason"])
    verdict = assess_quality(member, floor)
    if verdict.meets_floor and "learned" in summary and "candidates" not in summary:
        # The file lists no candidates, but a selection compared the members if their number is unchanged.
        diversity = summary.get("diversity") or {"members": 1, "traceability": 1.0}
        was_compared = not member.kept or diversity["members"] == len(family.members)
        if was_compared and diversity["traceability"] >= _MIN_STORED_TRACEABILITY:
            return MemberVerdict("confirmed", "meets the floor")
    return verdict


def _find_candidate(candidates: Sequence[Candidate], latent: Float[np.ndarray, " latent"]) -> Candidate | None:
    return next((candidate for candidate in candidates if candidate["latent"] == latent.tolist()), None)


def _collect_notes(family: Family) -> list[str]:
    summary = family.summary
    if "learned" not in summary:
        reason = "The run has too few episodes for member selection. " if summary.get("too_short") else ""
        return [f"{reason}`manyways select` selects and measures members."]
    notes = []
    candidates = summary.get("candidates", [])
    if candidates and sum(candidate["selected"] for candidate in candidates) < summary["asked"]:
        dropped = [candidate["status"] for candidate in candidates if not candidate["selected"]]
        labels = {"below_floor": "below the floor", "undecided": "not shown to meet it", "similar": "too similar"}
        counts = ", ".join(f"{dropped.count(key)} {label}" for key, label in labels.items() if key in dropped)
        notes.append(f"{summary['asked']} members were requested. Other candidates: {counts or 'none'}.")
        if "undecided" in dropped or not dropped:
            notes.append(
                f"Selection ran {summary['selection_episodes']:,} episodes; `manyways select --episodes N` with more "
                "may confirm more members."
            )
        if "similar" in dropped:
            notes.append("Training with a lower --quality, or with --features that members can vary, may give more.")
    if summary.get("anchor_fell_behind"):
        notes.append(
            "Another latent significantly outperforms the anchor, so the floor is relative to it. Train longer."
        )
    if structure := summary.get("reward_structure"):
        scope = "the whole team" if structure == "shared" else "one agent among random latents"
        notes.append(f"The rewards are {structure}, so a member controls {scope}. Set `rewards` to change it.")
    if summary.get("time_limited"):
        notes.append("A time limit reduced the episodes of selection, so the same seed may select other members.")
    return notes
