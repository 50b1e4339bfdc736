"""Member selection: shortlist latents, confirm their quality on held-out episodes, then name the most distinct."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from manyways.core.episode_log import EpisodeLog
from manyways.core.errors import make_unknown_name_error
from manyways.core.latents import Ball
from manyways.core.task import Task
from manyways.evaluation.candidate_pool import CandidatePool, PoolEntry
from manyways.evaluation.confirmation import MIN_ROUND_EPISODES, REFERENCE_COUNT, confirm_candidates, measure_references
from manyways.evaluation.distinct_subset import FeatureExtreme
from manyways.evaluation.diversity import compute_diversity_metrics, compute_feature_scale
from manyways.evaluation.evaluator import Episodes, Evaluator
from manyways.evaluation.member_choice import MemberChoice, choose_members
from manyways.evaluation.screening import Screening, obtain_feature_map, propose_ball_latents, screen_latents
from manyways.evaluation.selection_budget import ProgressCallback, SelectionBudget, SelectionTimeoutError
from manyways.evaluation.separation import get_default_identification_episodes
from manyways.evaluation.statistics import DEFAULT_FLOOR, build_member
from manyways.evaluation.traits import describe_traits
from manyways.policy.family import Family, Member
from manyways.policy.feature_map import FeatureMap, Latents
from manyways.storage.headers import Candidate, SelectionSummary

_SEED_NAMESPACE = 12
# On a Python environment, even the smallest selection would take a large part of a shorter run.
_MIN_TRAINING_EPISODES = 40
_MIN_REUSED_PROGRESS = 0.85
_MIN_EPISODES_PER_CANDIDATE = 12
_MIN_COMPARISON_EPISODES = 32
_COMPARISON_EPISODES_PER_IDENTIFICATION_EPISODE = 10
_MAX_COMPARISON_EPISODES = 1024
_UNRESOLVED_COMPARISON_FACTOR = 4


@dataclass(frozen=True)
class SelectionRequest:
    count: int  # the maximum number of members
    floor: float
    seed: int = 0
    retained: Mapping[str, Member] = field(default_factory=dict)  # they stay members whatever their results
    extremes: Sequence[FeatureExtreme] = ()
    identification_episodes: int | None = None  # None: as many as hold a few hundred decisions
    feature_map: FeatureMap | None = None  # an earlier map of the same weights, environment and features
    training_episodes: EpisodeLog | None = None  # of nearly the same weights, in the same environment
    other_env: str | None = None  # the environment's description, if it is not the one of training


@dataclass(frozen=True)
class Selection:
    members: dict[str, Member]
    summary: SelectionSummary
    feature_map: FeatureMap | None  # None leaves the family's map as it is

    def apply_to(self, family: Family) -> None:
        family.members = self.members
        family.summary.pop("too_short", None)
        family.summary.update(self.summary)
        family.feature_map = self.feature_map or family.feature_map


def parse_feature_extremes(
    feature_names: Sequence[str], highest: Sequence[str], lowest: Sequence[str]
) -> list[FeatureExtreme]:
    for name in (*highest, *lowest):
        if name not in feature_names:
            raise make_unknown_name_error("feature", name, feature_names)
    maxima = [FeatureExtreme(feature_names.index(name), sign=1) for name in highest]
    minima = [FeatureExtreme(feature_names.index(name), sign=-1) for name in lowest]
    return maxima + minima


def select_after_training(
    family: Family,
    evaluator: Evaluator,
    on_progress: ProgressCallback | None = None,
    time_limit: float | None = None,
    episode_log: EpisodeLog | None = None,
) -> Selection:
    """Select the members that the family's config requests, within a budget that scales with the run.

    The family's present members are retained. `time_limit` is in seconds.
    """
    config = family.config
    budget = SelectionBudget.for_training_run(family, evaluator.task, time_limit)
    budget.on_progress = on_progress
    min_steps = _MIN_TRAINING_EPISODES * family.summary["episode_length"]
    can_measure_anchor = budget.count_remaining_episodes() >= REFERENCE_COUNT * MIN_ROUND_EPISODES
    if not budget.is_jittable and (family.summary["steps"] < min_steps or not can_measure_anchor):
        return _skip_selection(family, family.members)
    request = SelectionRequest(
        count=family.latents.size if family.latents.is_finite else config["offer"],
        floor=config["quality"] or DEFAULT_FLOOR,
        seed=config["seed"],
        retained=family.members,
        identification_episodes=config.get("identification_episodes") or None,
        training_episodes=_select_reusable_episodes(episode_log, family, evaluator.task),
    )
    return select_members(family, evaluator, request, budget)


def _select_reusable_episodes(log: EpisodeLog | None, family: Family, task: Task) -> EpisodeLog | None:
    """Return the episodes from the end of the run, where an annealed learning rate hardly changes the policy."""
    config: Mapping[str, Any] = family.config
    if log is None or "fallback" in family.summary or not config[config["learner"]]["anneal"]:
        return None
    if task.spec.latents_per_env > 1 or config.get("teams"):  # training had other opponents than evaluation has
        return None
    return log.select_since(_MIN_REUSED_PROGRESS)


def select_members(
    family: Family, evaluator: Evaluator, request: SelectionRequest, budget: SelectionBudget
) -> Selection:
    """Select up to `request.count` distinct members that meet the floor. `family` is not modified."""
    search = _MemberSearch(family, evaluator, request, budget)
    evaluator.on_chunk = budget.record_chunk
    try:
        with suppress(SelectionTimeoutError):  # the finished rounds still count
            search.run()
    finally:
        evaluator.on_chunk = None
    if search.pool is None or not search.pool.measured_entries:
        return _skip_selection(family, request.retained)
    return search.build_selection(search.pool)


def _skip_selection(family: Family, retained: Mapping[str, Member]) -> Selection:
    """Offer the anchor, which needs no measurement to be usable."""
    anchor = {} if family.anchor is None or retained else {"anchor": Member(family.anchor)}
    return Selection({**retained, **anchor}, SelectionSummary(too_short=True), None)


class _MemberSearch:
    """The state of one selection, from which a result can be built after any round."""

    def __init__(
        self, family: Family, evaluator: Evaluator, request: SelectionRequest, budget: SelectionBudget
    ) -> None:
        self.family = family
        self.evaluator = evaluator
        self.request = request
        self.budget = budget
        self.pool: CandidatePool | None = None
        self.screening: Screening | None = None
        self.identification_episodes = request.identification_episodes or 1

    def run(self) -> None:
        request = self.request
        anchor = self.family.anchor
        reference_latent = self._screen().best_latent if anchor is None else anchor
        pool = CandidatePool(
            self.evaluator, self.budget, reference_latent, request.floor, (_SEED_NAMESPACE, request.seed, 1)
        )
        self.pool = pool
        for member in request.retained.values():
            pool.add_latent(member.latent).is_retained = True
        measure_references(pool)
        if request.identification_episodes is None:
            episode_length = float(pool.reference.episodes.lengths.mean())
            self.identification_episodes = get_default_identification_episodes(episode_length)
        if not pool.is_learned:
            if unmeasured := [entry for entry in pool.entries if not entry.episode_count]:
                pool.run_episodes(dict.fromkeys(unmeasured, pool.reference.episode_count))
            return

        is_ball = isinstance(self.family.latents, Ball)
        if is_ball:
            has_named_features = bool(self.family.config["features"])
            pool.feature_map = obtain_feature_map(
                pool, request.feature_map, request.training_episodes, has_named_features, request.seed
            )
        min_episodes = _COMPARISON_EPISODES_PER_IDENTIFICATION_EPISODE * self.identification_episodes
        min_episodes = int(np.clip(min_episodes, _MIN_COMPARISON_EPISODES, _MAX_COMPARISON_EPISODES))
        if len(request.retained) < request.count or request.extremes:
            self._add_candidates(pool, self._make_shortlist(pool, request.count))
        confirm_candidates(pool, min_episodes, is_ball)

        choice = self._choose(pool)
        if len(choice.selected) < request.count and choice.has_unresolved_pair:
            min_episodes *= _UNRESOLVED_COMPARISON_FACTOR
            confirm_candidates(pool, min_episodes, is_ball)
            choice = self._choose(pool)
        if pool.feature_map and pool.is_learned and len(choice.selected) + 1 < request.count:
            # Of six evenly spaced latents that are too close, every second one remains, though four may fit.
            latents = self._make_shortlist(pool, len(choice.selected) + 1)
            if self.budget.count_remaining_episodes() >= min_episodes * (len(latents) + REFERENCE_COUNT):
                self._add_candidates(pool, latents)
                confirm_candidates(pool, min_episodes, is_ball)

    def build_selection(self, pool: CandidatePool) -> Selection:
        choice = self._choose(pool)
        results = self._build_results(pool)
        members = _name_members(self.family, self.request, pool, choice.selected, results)
        reference = pool.reference_returns
        measured_episodes = [entry.episodes for entry in pool.measured_entries]
        mean_returns = [episodes.returns.mean() for episodes in measured_episodes]
        if self.screening and not self.family.latents.is_finite:
            mean_returns = self.screening.episodes.returns.mean(1).tolist()
        spec = self.evaluator.task.spec
        diversity = None
        if choice.distinct:
            features = Episodes.stack([entry.episodes for entry in choice.distinct]).features
            diversity = compute_diversity_metrics(features / compute_feature_scale(*measured_episodes))
        summary = SelectionSummary(
            learned=pool.is_learned,
            floor=self.request.floor,
            anchor_fell_behind=pool.is_learned and pool.compute_best_quality() > 1,
            asked=self.request.count,
            random_return=float(reference.random.mean()),
            anchor_return=None if self.family.anchor is None else float(reference.anchor.mean()),
            mean_return=float(np.mean(mean_returns)),
            diversity=None if diversity is None else asdict(diversity),
            candidates=[_build_candidate(member, entry, choice) for entry, member in results.items()],
            identification_episodes=self.identification_episodes,
            identification_accuracy=choice.accuracy,
            selected_in=self.request.other_env,
            reward_structure=spec.rewards if spec.agents > 1 else None,
            selection_episodes=self.budget.used_episodes,
            time_limited=self.budget.is_time_limited,
            selection_seconds=self.budget.elapsed_seconds,
        )
        return Selection(members, summary, pool.feature_map)

    def _screen(self) -> Screening:
        if self.screening is None:
            seed = (_SEED_NAMESPACE, self.request.seed, 0)
            self.screening = screen_latents(self.family, self.evaluator, self.budget, self.request.count, seed)
        return self.screening

    def _make_shortlist(self, pool: CandidatePool, count: int) -> Latents:
        space = self.family.latents
        extremes = self.request.extremes
        if space.is_finite:
            return np.eye(space.size, dtype=np.float32)
        if isinstance(space, Ball):
            return propose_ball_latents(pool, count, extremes, self.identification_episodes)
        return self._screen().make_shortlist(float(pool.random.episodes.returns.mean()), pool.floor, count, extremes)

    def _add_candidates(self, pool: CandidatePool, latents: Latents) -> None:
        """Add as many of `latents` as the remaining episodes can decide."""
        max_count = self.budget.count_remaining_episodes() // _MIN_EPISODES_PER_CANDIDATE - REFERENCE_COUNT
        for latent in latents:
            if sum(not entry.episode_count for entry in pool.entries) < max_count:
                pool.add_latent(latent)

    def _choose(self, pool: CandidatePool) -> MemberChoice:
        # A finite family's anchor is one of its members. Elsewhere it competes like any other latent.
        keep_anchor = self.family.latents.is_finite
        return choose_members(
            pool, self.request.count, self.request.extremes, self.identification_episodes, keep_anchor
        )

    def _build_results(self, pool: CandidatePool) -> dict[PoolEntry, Member]:
        names = self.evaluator.task.feature_names
        resolution = pool.compute_resolution()
        baseline = pool.reference.episodes.features
        results = {}
        for entry in pool.measured_entries:
            traits = describe_traits(
                entry.episodes.features, baseline, names, resolution, self.family.anchor is not None
            )
            reference = pool.reference_returns.truncate(entry.episode_count)
            member = build_member(entry.get_latent(), entry.episodes, reference, names, traits)
            results[entry] = replace(member, measured_in=self.request.other_env)
        return results


def _name_members(
    family: Family,
    request: SelectionRequest,
    pool: CandidatePool,
    selected: Sequence[PoolEntry],
    results: Mapping[PoolEntry, Member],
) -> dict[str, Member]:
    """A latent that is already a member keeps its name. The others get "anchor" or "m1", "m2", ..."""
    members = {
        name: replace(results.get(pool.add_latent(member.latent), Member(member.latent)), kept=member.kept)
        for name, member in request.retained.items()
    }
    known_names = {member.latent.tobytes(): name for name, member in family.members.items()}
    if family.anchor is not None and "anchor" not in members:
        known_names[family.anchor.tobytes()] = "anchor"
    names = {entry: known_names.get(entry.get_latent().tobytes()) for entry in selected if not entry.is_retained}
    used_names = {*members, *names.values()}
    unused_names = (f"m{number}" for number in itertools.count(1) if f"m{number}" not in used_names)
    return members | {name or next(unused_names): results[entry] for entry, name in names.items()}


def _build_candidate(member: Member, entry: PoolEntry, choice: MemberChoice) -> Candidate:
    return Candidate(
        latent=member.latent.tolist(),
        mean_return=member.mean_return,
        margin=member.margin,
        quality=member.quality,
        quality_margin=member.quality_margin,
        episodes=member.episodes,
        success_rate=member.success_rate,
        features=dict(member.features),
        traits=member.traits,
        status=choice.decisions[entry].status,
        reason=choice.decisions[entry].reason,
        selected=entry in choice.selected,
    )
