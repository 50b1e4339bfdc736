"""Decides which measured candidates become members, and why each of the others does not."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from manyways.evaluation.candidate_pool import CandidatePool, PoolEntry
from manyways.evaluation.distinct_subset import FeatureExtreme, find_extreme_indices, select_distinct_subset
from manyways.evaluation.evaluator import Episodes
from manyways.evaluation.floor_evidence import FloorEvidence, explain_rejection
from manyways.evaluation.separation import Separation, compute_separation
from manyways.evaluation.verdict import MemberVerdict


@dataclass(frozen=True)
class MemberChoice:
    decisions: dict[PoolEntry, MemberVerdict]  # of every measured entry
    selected: list[PoolEntry]
    distinct: list[PoolEntry]  # the selected entries that meet the floor and differ from each other
    accuracy: float | None  # of identifying an entry among `distinct`
    has_unresolved_pair: bool = False  # two entries may differ enough, but too few episodes show it


def choose_members(
    pool: CandidatePool, count: int, extremes: Sequence[FeatureExtreme], identification_episodes: int, keep_anchor: bool
) -> MemberChoice:
    """Choose the retained entries, those of `extremes`, then distinct entries that meet the floor, up to `count`."""
    retained = [entry for entry in pool.entries if entry.is_retained]
    if not pool.is_learned:
        decision = MemberVerdict("undecided", "quality is undefined, because nothing was learned")
        return MemberChoice(dict.fromkeys(pool.measured_entries, decision), retained, [], None)
    evidence = pool.compute_evidence()
    decisions = {entry: _explain_rejection(entry, values) for entry, values in evidence.items()}
    accepted = [entry for entry, values in evidence.items() if values.meets_floor]
    if not accepted:
        return MemberChoice(decisions, retained, [], None)

    features = Episodes.stack([entry.episodes for entry in accepted]).features
    separation = compute_separation(features, pool.compute_resolution(), identification_episodes)
    means = np.array([entry.episodes.features.mean(0) for entry in accepted])
    required = list(dict.fromkeys([*retained, *(accepted[index] for index in find_extreme_indices(means, extremes))]))
    if keep_anchor and not required and pool.reference in accepted:
        required = [pool.reference]
    distinct_indices: list[int] = []
    for index in [accepted.index(entry) for entry in required if entry in accepted]:
        if separation.are_distinct([*distinct_indices, index]):
            distinct_indices.append(index)
    free_count = count - len(required)
    if free_count > 0:
        distinct_indices = select_distinct_subset(separation, len(distinct_indices) + free_count, distinct_indices)

    for index, entry in enumerate(accepted):
        decisions[entry] = _explain_comparison(separation, index, distinct_indices, identification_episodes)
    distinct = [accepted[index] for index in distinct_indices]
    return MemberChoice(
        decisions=decisions,
        selected=list(dict.fromkeys([*required, *distinct])),
        distinct=distinct,
        accuracy=separation.compute_accuracy(distinct_indices) if len(distinct) > 1 else None,
        has_unresolved_pair=bool((separation.is_visible & ~separation.is_significant).any()),
    )


def _explain_rejection(entry: PoolEntry, evidence: FloorEvidence) -> MemberVerdict:
    status, reason = explain_rejection(evidence)
    return MemberVerdict(status, f"{reason}; retried nearer the anchor" if entry.is_replaced else reason)


def _explain_comparison(
    separation: Separation, index: int, distinct_indices: Sequence[int], identification_episodes: int
) -> MemberVerdict:
    if index in distinct_indices:
        return MemberVerdict("confirmed", "meets the floor" + " and is distinct" * (len(distinct_indices) > 1))
    if separation.are_distinct([*distinct_indices, index]):
        reason = "exceeds the requested number"
    elif not separation.is_visible[index, distinct_indices].all():
        reason = "shows no visible difference from another member"
    elif not separation.is_significant[index, distinct_indices].all():
        reason = "its difference from another member is not significant"
    else:
        episodes = "one episode does" if identification_episodes == 1 else f"{identification_episodes} episodes do"
        reason = f"{episodes} not distinguish it from the other members"
    return MemberVerdict("similar", f"meets the floor, but {reason}")
