"""The latents that a family page shows. Each has one set of results, which every section reads."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from manyways.core.palette import get_series_color
from manyways.evaluation.comparison import Evaluation
from manyways.evaluation.diversity import compute_feature_scale
from manyways.policy.family import Family, Member
from manyways.reports.labels import get_member_letter
from manyways.reports.report_data import Latent, ReportData, find_latent_index, get_members_with_results
from manyways.storage.headers import Candidate

_OBSERVATION_ENTRY_PATTERN = re.compile(r".*\[\d+\]")


class Badge(NamedTuple):
    """What identifies a member throughout the page."""

    name: str
    letter: str
    color: str


class LatentEntry(NamedTuple):
    latent: Latent
    badge: Badge | None  # None unless it is a member
    data_index: int | None  # into `ReportData.latents`; None for a latent that was found later
    results: Member | None  # in the page's environment


@dataclass(frozen=True)
class LatentEntries:
    members: dict[str, LatentEntry]
    samples: list[LatentEntry]  # the candidates and sampled latents that are not members
    feature_names: list[str]
    feature_scale: Float[np.ndarray, " features"]

    @property
    def measured_members(self) -> list[LatentEntry]:
        return [entry for entry in self.members.values() if self._has_features(entry)]

    @property
    def measured(self) -> list[LatentEntry]:
        """The members and samples that have results for every feature."""
        return [*self.measured_members, *filter(self._has_features, self.samples)]

    def stack_features(self, entries: Sequence[LatentEntry]) -> Float[np.ndarray, "entries features"]:
        rows = [[entry.results.features[name] for name in self.feature_names] for entry in entries if entry.results]
        return np.array(rows).reshape(len(entries), len(self.feature_names))

    def rank_features(self, entries: Sequence[LatentEntry]) -> list[int]:
        """Return the feature indices by descending variance between `entries`, in units of `feature_scale`."""
        if not entries:
            return []
        return np.argsort(-(self.stack_features(entries) / self.feature_scale).var(0), kind="stable").tolist()

    def _has_features(self, entry: LatentEntry) -> bool:
        return entry.results is not None and all(name in entry.results.features for name in self.feature_names)


def collect_latent_entries(
    family: Family, report_data: ReportData, evaluation: Evaluation | None, candidates: Sequence[Candidate]
) -> LatentEntries:
    """Results that selection stored take precedence over the report's `evaluation`, which has fewer episodes."""
    data = report_data.evaluation_data
    sampled_results: dict[int, Member] = {}
    if data and evaluation:
        sampled_results = dict(zip(data.sampled_indices.tolist(), evaluation.latents, strict=True))

    stored_results = get_members_with_results(family) if report_data.is_training_env else {}
    members = {}
    for position, (name, member) in enumerate(family.members.items()):
        index = report_data.find_latent_index(member.latent)
        results: Member | None
        if name in stored_results:
            results = member
        elif evaluation and name in evaluation.members:
            results = evaluation.members[name]
        else:
            results = None if index is None else sampled_results.get(index)
        badge = Badge(name, get_member_letter(position), get_series_color(position))
        members[name] = LatentEntry(member.latent, badge, index, results)

    samples = []
    shown_latents = [entry.latent for entry in members.values()]
    for results in (*map(_convert_candidate, candidates), *sampled_results.values()):
        if find_latent_index(shown_latents, results.latent) is None:
            shown_latents.append(results.latent)
            samples.append(LatentEntry(results.latent, None, report_data.find_latent_index(results.latent), results))
    return LatentEntries(members, samples, *_get_feature_scale(family, report_data))


def has_unnamed_features(family: Family, feature_names: Sequence[str]) -> bool:
    """Whether the features are entries of the observation, like obs[3]."""
    is_from_observation = all(isinstance(source, int) for source in family.config.get("features", []))
    return is_from_observation and any(map(_OBSERVATION_ENTRY_PATTERN.fullmatch, feature_names))


def _convert_candidate(candidate: Candidate) -> Member:
    return Member(
        latent=np.array(candidate["latent"], np.float32),
        mean_return=candidate["mean_return"],
        margin=candidate["margin"],
        quality=candidate["quality"],
        quality_margin=candidate["quality_margin"],
        episodes=candidate["episodes"],
        features=candidate["features"],
        success_rate=candidate["success_rate"],
    )


def _get_feature_scale(family: Family, report_data: ReportData) -> tuple[list[str], Float[np.ndarray, " features"]]:
    """Return the feature names, and each feature's per-step standard deviation or else its magnitude."""
    if data := report_data.evaluation_data:
        return data.env_info.feature_names, compute_feature_scale(data.episodes)
    if family.feature_map:
        return list(family.feature_map.ranges), family.feature_map.step_std
    means = [member.features for member in get_members_with_results(family).values()]
    names = list(means[0]) if means else []
    return names, np.array([max(abs(features.get(name, 0)) for features in means) or 1 for name in names])
