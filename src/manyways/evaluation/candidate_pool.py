"""The candidates of a member selection and their episodes. All of them run the same sequence of initial states."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from manyways.core.transition import PolicyAssignment
from manyways.evaluation.evaluator import Episodes, Evaluator, Seed
from manyways.evaluation.floor_evidence import FloorEvidence, compute_floor_evidence, find_worst_shortfall
from manyways.evaluation.selection_budget import SelectionBudget
from manyways.evaluation.separation import FeatureResolution, compute_feature_resolution
from manyways.evaluation.statistics import ReferenceReturns
from manyways.policy.feature_map import FeatureMap

MAX_CANDIDATE_EPISODES = 4096
_MIN_EPISODES_FOR_BEST_QUALITY = 16


@dataclass(eq=False)
class PoolEntry:
    latent: Float[np.ndarray, " latent"] | None  # None for the random policy
    is_retained: bool = False  # it stays a member whatever its results
    is_abandoned: bool = False  # it gets no more episodes
    is_replaced: bool = False  # by a latent nearer to the anchor
    _episodes: Episodes | None = None

    @property
    def episodes(self) -> Episodes:
        assert self._episodes is not None
        return self._episodes

    @property
    def episode_count(self) -> int:
        return 0 if self._episodes is None else len(self._episodes.returns)

    def get_latent(self) -> Float[np.ndarray, " latent"]:
        assert self.latent is not None
        return self.latent

    def append_episodes(self, episodes: Episodes) -> None:
        self._episodes = episodes if self._episodes is None else Episodes.concatenate([self._episodes, episodes])


class CandidatePool:
    """`entries` starts with the reference: the anchor, or the best latent of a family that has none."""

    def __init__(
        self,
        evaluator: Evaluator,
        budget: SelectionBudget,
        reference_latent: Float[np.ndarray, " latent"],
        floor: float,
        seed: Seed,
    ) -> None:
        self.evaluator = evaluator
        self.budget = budget
        self.floor = floor
        self.random = PoolEntry(None)
        self.reference = PoolEntry(reference_latent)
        self.entries = [self.reference]
        self.feature_map: FeatureMap | None = None  # fitted on other episodes
        self._seed = seed
        self._round_index = 0

    @property
    def measured_entries(self) -> list[PoolEntry]:
        return [entry for entry in self.entries if entry.episode_count]

    @property
    def reference_returns(self) -> ReferenceReturns:
        return ReferenceReturns(random=self.random.episodes.returns, anchor=self.reference.episodes.returns)

    @property
    def is_learned(self) -> bool:
        return self.reference.episode_count > 0 and self.reference_returns.learned

    def add_latent(self, latent: Float[np.ndarray, " latent"]) -> PoolEntry:
        """Return the entry of `latent`, which is created if there is none."""
        for entry in self.entries:
            if np.array_equal(entry.get_latent(), latent):
                return entry
        self.entries.append(PoolEntry(np.asarray(latent, np.float32)))
        return self.entries[-1]

    def run_episodes(self, target_counts: Mapping[PoolEntry, int]) -> None:
        """Extend each entry to its target count in one batch, and both references to the largest count."""
        max_count = max(target_counts.values())
        counts = {**target_counts, self.reference: max_count, self.random: max_count}
        starts = {entry: np.arange(entry.episode_count, count) for entry, count in counts.items()}
        starts = {entry: indices for entry, indices in starts.items() if len(indices)}
        sizes = [len(indices) for indices in starts.values()]
        assignments = PolicyAssignment.concatenate([self._assign_policy(entry) for entry in starts])
        self._round_index += 1
        results = self.evaluator.evaluate_from_starts(
            assignments.select(np.repeat(np.arange(len(starts)), sizes)),
            np.concatenate(list(starts.values())),
            MAX_CANDIDATE_EPISODES,
            self._seed,
            noise_seed=(*self._seed, self._round_index),
        )
        self.budget.used_episodes += sum(sizes)
        for entry, rows in zip(starts, np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), strict=True):
            entry.append_episodes(results.select(rows))

    def compute_best_quality(self) -> float:
        """Return the quality that `floor` is a fraction of. It is 1, the anchor's, unless the anchor is too weak.

        If the anchor misses the floor relative to another latent's lower confidence bound, that bound is used instead,
        because a weak anchor would admit poor latents.
        """
        bounds = [1.0]
        for entry in self.entries:
            if entry.episode_count >= _MIN_EPISODES_FOR_BEST_QUALITY:
                reference = self.reference_returns.truncate(entry.episode_count)
                returns = entry.episodes.returns
                if reference.learned:
                    bounds.append(
                        float(reference.compute_quality(returns)) - reference.compute_quality_half_width(returns)
                    )
        return max(bounds) if self.floor * max(bounds) > 1 else 1.0

    def compute_evidence(self) -> dict[PoolEntry, FloorEvidence]:
        """Return the evidence of each measured entry. `is_learned` must be true."""
        returns = {entry: entry.episodes.returns for entry in self.measured_entries}
        worst_shortfall = find_worst_shortfall(list(returns.values()))
        min_quality = self.floor * self.compute_best_quality()
        evidence = {
            entry: compute_floor_evidence(
                values, self.reference_returns, min_quality, worst_shortfall, self._is_predicted(entry, min_quality)
            )
            for entry, values in returns.items()
        }
        # The reference has a quality of 1 by definition.
        evidence[self.reference] = FloorEvidence(1 - min_quality, 0.0, self.reference.episode_count, 0.0, 0.0)
        return evidence

    def compute_resolution(self) -> FeatureResolution:
        return compute_feature_resolution([entry.episodes for entry in self.measured_entries], self.random.episodes)

    def _is_predicted(self, entry: PoolEntry, min_quality: float) -> bool:
        if self.feature_map is None:
            return False
        return bool(self.feature_map.model.predict_quality_bound(entry.get_latent()[None])[0] >= min_quality)

    def _assign_policy(self, entry: PoolEntry) -> PolicyAssignment:
        if entry.latent is None:
            return self.evaluator.assign_random_policy()
        return self.evaluator.assign_policy(0, entry.latent[None])
