"""Finding members of a trained family: by diversity, by requested features, and for a changed environment."""

import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike
from pydantic import SkipValidation

from manyways.api.env_comparison import describe_other_env, has_other_features
from manyways.api.env_overrides import EnvOverrides, build_task_with_overrides
from manyways.api.loading import FamilySource, load
from manyways.api.process_settings import use_process_settings
from manyways.api.validation import EpisodeBudget, EpisodeCount, MemberCount, QualityFloor, Seed, validate_arguments
from manyways.core.errors import InputError
from manyways.core.task import Task
from manyways.evaluation.adaptation import Adaptation, evaluate_search_result, run_search
from manyways.evaluation.cross_play import update_cross_play
from manyways.evaluation.evaluator import Evaluator, get_episode_budget
from manyways.evaluation.selection import Selection, SelectionRequest, parse_feature_extremes, select_members
from manyways.evaluation.selection_budget import ProgressCallback, SelectionBudget
from manyways.evaluation.statistics import DEFAULT_FLOOR
from manyways.evaluation.targeting import find_target_member
from manyways.latent_search.search import Search, Strategy
from manyways.policy.family import Family, Member

LatentSource = str | Member | ArrayLike  # a member's name, a member, or a latent
_MIN_ADAPTATION_NUM_ENVS = 16
_PROGRESS_INTERVAL_SECONDS = 5
_TARGET_EVALUATIONS = 4  # two latents, the anchor and the random policy
_TARGET_EPISODE_BOUNDS = (16, 1024)


@use_process_settings()
@validate_arguments
def select(
    run: FamilySource,
    n: MemberCount = 6,
    *,
    floor: QualityFloor | None = None,
    highest: Sequence[str] = (),
    lowest: Sequence[str] = (),
    episodes: EpisodeBudget | None = None,
    identification_episodes: EpisodeBudget | None = None,
    seed: Seed = 0,
    progress: bool = False,
    **overrides: Unpack[EnvOverrides],
) -> dict[str, Member]:
    """Replace the family's members with up to `n` of the most distinct latents that meet the quality floor.

    Members that the user named are retained. Nothing is saved: use `edit_run`, or call `family.save()`.

    Args:
        floor: The minimum quality. The default is the one used in training.
        highest: Features for which the latent with the highest mean is included.
        lowest: Features for which the latent with the lowest mean is included.
        episodes: The total number of episodes that selection may run. The default scales with the training run.
        identification_episodes: The number of episodes from which a member must be identifiable. The default is the
            one used in training, or as many as hold a few hundred decisions.
        progress: Print the progress on stderr.

    Raises:
        InputError: if no latent qualifies. The family is then unchanged.
    """
    family = load(run)
    task = build_task_with_overrides(family, overrides, "select")
    other_env = describe_other_env(family, task, overrides)
    # A feature map describes one environment and one set of features.
    is_map_applicable = other_env is None and not has_other_features(family, overrides)
    request = SelectionRequest(
        count=n,
        floor=(family.config["quality"] or DEFAULT_FLOOR) if floor is None else floor,
        seed=seed,
        retained={name: member for name, member in family.members.items() if member.kept},
        extremes=parse_feature_extremes(task.feature_names, highest, lowest),
        identification_episodes=identification_episodes or family.config.get("identification_episodes") or None,
        feature_map=family.feature_map if is_map_applicable else None,
        other_env=other_env,
    )
    budget = SelectionBudget.on_demand(family, task, episodes)
    budget.on_progress = _make_progress_printer() if progress else None
    with Evaluator(task, family.policy) as evaluator:
        selection = select_members(family, evaluator, request, budget)
        _check_selection(family, selection, other_env or task.name)
        if not is_map_applicable:
            selection = replace(selection, feature_map=None)
        selection.apply_to(family)
        if other_env is None:
            update_cross_play(family, evaluator)
    return family.members


def _make_progress_printer() -> ProgressCallback:
    next_time = time.perf_counter() + _PROGRESS_INTERVAL_SECONDS

    def print_progress(status: str) -> None:
        nonlocal next_time
        if time.perf_counter() >= next_time:
            next_time = time.perf_counter() + _PROGRESS_INTERVAL_SECONDS
            print(status, file=sys.stderr)

    return print_progress


def _check_selection(family: Family, selection: Selection, env_description: str) -> None:
    """Raise InputError if `selection` found nothing, and warn if it moves a name to another latent."""
    summary = selection.summary
    if not summary["learned"]:
        raise InputError(
            f"No member was selected, because the family is not significantly better than a random policy in "
            f"{env_description} (random policy: {summary['random_return']:.4g}; family: {summary['mean_return']:.4g}). "
            "The members are unchanged. `manyways adapt` searches for a latent that works in a changed environment."
        )
    if not selection.members:
        raise InputError(
            f"No latent was shown to meet the floor of {summary['floor']:g} in {env_description} within "
            f"{summary['selection_episodes']:,} episodes. The members are unchanged. "
            "Raise `episodes`, or lower the floor."
        )
    moved_names = [
        name
        for name, member in selection.members.items()
        if name in family.members and not np.array_equal(member.latent, family.members[name].latent)
    ]
    if moved_names:
        warnings.warn(
            f"These names now refer to other latents: {', '.join(moved_names)}. Selection retains a member that you "
            "have named (`manyways name`).",
            stacklevel=2,
        )


@use_process_settings()
@validate_arguments
def target(
    run: FamilySource,
    targets: SkipValidation[Mapping[str, float]],
    *,
    name: str | None = None,
    episodes: EpisodeCount | None = None,
    seed: Seed = 0,
    **overrides: Unpack[EnvOverrides],
) -> Member:
    """Return the member whose mean features are `targets`, with its measured features and quality.

    Args:
        targets: Values within `family.feature_ranges`, by feature name. Features that are left out are free.
        name: If given, the member is added to the family under this name. Nothing is saved.
        episodes: Held-out episodes on which the member is measured. The default takes a few seconds.
    """
    family = load(run)
    family.get_feature_map().check_targets(targets)
    if name is not None:
        family.check_new_name(name)
    task = build_task_with_overrides(family, overrides, "target")
    episodes = episodes or choose_member_episode_count(family, task)
    with Evaluator(task, family.policy) as evaluator:
        member = find_target_member(family, evaluator, targets, episodes, seed)
    member = replace(member, measured_in=describe_other_env(family, task, overrides))
    return member if name is None else family.add(name, member)


def choose_member_episode_count(family: Family, task: Task) -> int:
    """Return how many episodes measure one new member in a few seconds."""
    budget = get_episode_budget(task, family.summary.get("episode_length", task.max_steps))
    return int(np.clip(budget / _TARGET_EVALUATIONS, *_TARGET_EPISODE_BOUNDS))


@use_process_settings()
@validate_arguments
def adapt(
    run: FamilySource,
    *,
    budget: EpisodeBudget = 30,
    trial_episodes: EpisodeBudget = 1,
    strategy: SkipValidation[Strategy] = "gaussian-process",
    among: SkipValidation[Sequence[LatentSource] | Literal["members"] | None] = None,
    name: str | None = None,
    episodes: EpisodeCount = 32,
    seed: Seed = 0,
    **overrides: Unpack[EnvOverrides],
) -> Adaptation:
    """Search for the latent with the highest return in the environment that `overrides` describes.

    Args:
        budget: The total number of search episodes.
        trial_episodes: Episodes averaged into the score of each trial.
        among: Restrict the search to these members or latents, or with "members" to all of the family's members.
        name: If given, the best latent is added to the family under this name. Nothing is saved.
        episodes: Held-out episodes on which the best latent is evaluated.
    """
    if trial_episodes > budget:
        raise InputError(f"Invalid argument trial_episodes: expected at most budget={budget}; got {trial_episodes}.")
    family = load(run)
    if name is not None:
        family.check_new_name(name)
    task = build_task_with_overrides(family, overrides, "adapt")
    search = Search(family, budget // trial_episodes, seed, strategy, among)
    with Evaluator(task, family.policy, max_num_envs=max(trial_episodes, _MIN_ADAPTATION_NUM_ENVS)) as evaluator:
        run_search(search, evaluator, trial_episodes, seed)
        result = evaluate_search_result(family, search, evaluator, episodes, seed)
    result = replace(result, winner=replace(result.winner, measured_in=describe_other_env(family, task, overrides)))
    if name is not None:
        family.add(name, result.winner)
    return result
