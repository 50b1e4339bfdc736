"""Sequential confirmation: episodes go to the candidates that are not yet shown to meet or to miss the floor."""

import math

import numpy as np

from manyways.evaluation.candidate_pool import MAX_CANDIDATE_EPISODES, CandidatePool, PoolEntry
from manyways.evaluation.floor_evidence import FloorEvidence

REFERENCE_COUNT = 2  # the anchor and the random policy run along with the candidates
MIN_ROUND_EPISODES = 4

_PILOT_BUDGET_FRACTION = 1 / 32
_MAX_PILOT_EPISODES = 32
_MAX_LEARNING_TEST_FRACTION = 0.7  # of the budget, which has no other use if nothing was learned
_MIN_EPISODES = 16  # before any decision on a candidate, if the budget allows
_MAX_FIRST_ROUND_EPISODES = 128
_FIRST_ROUND_FRACTION = 0.15  # of a candidate's share of the budget
_ROUND_GROWTH = 0.6  # a later round's episodes, as a fraction of those so far
_OPTIMISM_STANDARD_ERRORS = 1.0
_FUTILITY_STANDARD_ERRORS = 2.0  # where no other latent can replace the candidate
_REPLACEMENT_FRACTION = 0.35  # of a candidate's episodes, after which it is assessed without optimism
_REPLACEMENT_MARGIN = 1.5  # times the required excess
_MIN_TARGET_LOSS = 0.25  # as a fraction of the slack
_RADIUS_FACTOR_RANGE = (0.5, 0.9)
_MIN_RADIUS = 0.05


def measure_references(pool: CandidatePool) -> None:
    """Run the reference and the random policy until the reference is clearly better, or enough episodes are spent."""
    budget = pool.budget
    pilot_count = _PILOT_BUDGET_FRACTION * budget.guaranteed_episodes
    pool.run_episodes({pool.reference: int(np.clip(pilot_count, MIN_ROUND_EPISODES, _MAX_PILOT_EPISODES))})
    budget.steps_per_episode = max(float(pool.reference.episodes.lengths.mean()), 1) * pool.evaluator.task.spec.agents
    budget.fit_to_time_allowance()
    max_count = _MAX_LEARNING_TEST_FRACTION * budget.count_remaining_episodes() / REFERENCE_COUNT
    while not pool.is_learned and 2 * pool.reference.episode_count <= min(max_count, MAX_CANDIDATE_EPISODES):
        pool.run_episodes({pool.reference: 2 * pool.reference.episode_count})


def confirm_candidates(pool: CandidatePool, min_episodes: int, can_move_inward: bool) -> None:
    """Run rounds of episodes until every candidate is decided or the budget is spent.

    Args:
        min_episodes: the episodes that a candidate that meets the floor needs for its comparison with the others.
        can_move_inward: whether a latent nearer to the origin has a higher quality. If so, a candidate that is
            unlikely to be confirmed is replaced by such a latent.
    """
    while pool.is_learned:
        evidence = pool.compute_evidence()
        open_entries = _list_open_entries(pool, evidence, min_episodes)
        share = pool.budget.count_remaining_episodes() // (len(open_entries) + REFERENCE_COUNT)
        for entry in open_entries:
            if entry in evidence and not evidence[entry].meets_floor and entry.episode_count >= _MIN_EPISODES:
                _review_candidate(pool, entry, evidence[entry], share, can_move_inward)
        open_entries = _list_open_entries(pool, evidence, min_episodes)
        share = pool.budget.count_remaining_episodes() // (len(open_entries) + REFERENCE_COUNT)
        if not open_entries or share < MIN_ROUND_EPISODES:
            return
        pool.budget.stage = f"confirming {len(open_entries)} of {len(pool.entries)} candidates"
        # A compiled batch takes as long when it is partly empty.
        batch_share = pool.evaluator.batch_size // (len(open_entries) + REFERENCE_COUNT)
        pool.run_episodes({entry: _get_target_count(entry, share, batch_share) for entry in open_entries})


def _list_open_entries(
    pool: CandidatePool, evidence: dict[PoolEntry, FloorEvidence], min_episodes: int
) -> list[PoolEntry]:
    def is_open(entry: PoolEntry) -> bool:
        if entry.is_abandoned or entry.episode_count >= MAX_CANDIDATE_EPISODES:
            return False
        if entry.episode_count < min_episodes:
            return True
        return entry is not pool.reference and not evidence[entry].meets_floor

    return [entry for entry in pool.entries if is_open(entry)]


def _get_target_count(entry: PoolEntry, share: int, batch_share: int) -> int:
    first_round_size = np.clip(_FIRST_ROUND_FRACTION * share, _MIN_EPISODES, _MAX_FIRST_ROUND_EPISODES)
    round_size = max(first_round_size, _ROUND_GROWTH * entry.episode_count, batch_share)
    return min(entry.episode_count + int(min(round_size, share)), MAX_CANDIDATE_EPISODES)


def _review_candidate(
    pool: CandidatePool, entry: PoolEntry, evidence: FloorEvidence, share: int, can_move_inward: bool
) -> None:
    """Abandon or replace `entry` if `share` more episodes are unlikely to confirm it."""
    final_count = min(entry.episode_count + share, MAX_CANDIDATE_EPISODES)
    deficit = evidence.compute_required_excess(final_count) - evidence.excess
    factor = _find_radius_factor(entry, evidence, share) if can_move_inward and not entry.is_retained else None
    if factor is None:
        # A retained member is reported in any case, so it runs until it is shown to miss the floor.
        is_futile = deficit > _FUTILITY_STANDARD_ERRORS * evidence.standard_error
        entry.is_abandoned = evidence.misses_floor or (is_futile and not entry.is_retained)
        return
    is_early = entry.episode_count < _REPLACEMENT_FRACTION * final_count
    if deficit > is_early * _OPTIMISM_STANDARD_ERRORS * evidence.standard_error:
        entry.is_abandoned = True
        entry.is_replaced = True
        pool.add_latent(factor * entry.get_latent())


def _find_radius_factor(entry: PoolEntry, evidence: FloorEvidence, share: int) -> float | None:
    """Return the factor on the latent that `share` episodes are likely to confirm, or None if there is none.

    It assumes that the loss of quality grows with the square of the radius. Where a latent fails, the loss usually
    grows faster than that, and the returns vary more than those of its replacement.
    """
    if share < _MIN_EPISODES or np.linalg.norm(entry.get_latent()) < _MIN_RADIUS:
        return None
    required_excess = evidence.compute_required_excess(min(share, MAX_CANDIDATE_EPISODES))
    if required_excess >= evidence.slack and not evidence.misses_floor:
        return None
    loss = evidence.slack - evidence.excess
    target_loss = max(evidence.slack - _REPLACEMENT_MARGIN * required_excess, _MIN_TARGET_LOSS * evidence.slack)
    if loss <= 0:
        return None
    return float(np.clip(math.sqrt(max(target_loss, 0) / loss), *_RADIUS_FACTOR_RANGE))
