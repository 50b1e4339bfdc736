"""Evaluating and comparing trained families, and tournaments between them."""

from collections.abc import Sequence
from typing import Unpack

from pydantic import SkipValidation

from manyways.api.env_comparison import describe_other_env
from manyways.api.env_overrides import ContextRanges, EnvOverrides, build_task_with_overrides
from manyways.api.loading import FamilySource, load
from manyways.api.process_settings import use_process_settings
from manyways.api.validation import (
    EpisodeBudget,
    EpisodeCount,
    GameCount,
    LatentCount,
    QualityFloor,
    Seed,
    validate_arguments,
)
from manyways.builders.user_code import get_user_callables
from manyways.core.errors import InputError
from manyways.core.task import Task
from manyways.evaluation.comparison import Evaluation, compare_evaluations, list_config_differences
from manyways.evaluation.episode_data import EvaluationData, collect_evaluation_data
from manyways.evaluation.evaluator import Evaluator
from manyways.evaluation.tournament import Tournament, run_round_robin
from manyways.policy.family import Family

_DEFAULT_JAX_ENV_EPISODES = 32
_DEFAULT_HOST_ENV_EPISODES = 12
_TOURNAMENT_NUM_ENVS = 2048


def evaluate(
    run: FamilySource,
    *,
    episodes: EpisodeCount | None = None,
    latents: LatentCount = 16,
    deterministic: bool = False,
    floor: QualityFloor | None = None,
    identification_episodes: EpisodeBudget | None = None,
    seed: Seed = 0,
    **overrides: Unpack[EnvOverrides],
) -> Evaluation:
    """Measure the returns, quality and diversity of one family. The arguments are those of `compare`."""
    evaluations = compare(
        [run],
        episodes=episodes,
        latents=latents,
        deterministic=deterministic,
        floor=floor,
        identification_episodes=identification_episodes,
        seed=seed,
        **overrides,
    )
    return evaluations[0]


@use_process_settings()
@validate_arguments
def compare(
    runs: SkipValidation[Sequence[FamilySource]],
    *,
    episodes: EpisodeCount | None = None,
    latents: LatentCount = 16,
    deterministic: bool = False,
    floor: QualityFloor | None = None,
    identification_episodes: EpisodeBudget | None = None,
    seed: Seed = 0,
    grid: Sequence[ContextRanges | None] = (None,),
    **overrides: Unpack[EnvOverrides],
) -> list[Evaluation]:
    """Evaluate families with the same initial states, episode counts, quality floor, features and feature scale.

    Args:
        episodes: Held-out episodes for each latent. The default is 32 on a JAX environment and 12 otherwise.
        latents: The number of latents to sample from a sphere, capped by the size of the smallest finite family.
        deterministic: Take the most probable action instead of sampling.
        floor: The minimum quality. The default is the lowest with which any of the families' members were selected.
        identification_episodes: The number of episodes from which a member must be identifiable to count as distinct.
        grid: Contexts to evaluate at, such as [{"wind": 0}, {"wind": 2}].

    Returns:
        One evaluation for each run and each point of `grid`, ordered by run.
    """
    families = [load(run) for run in runs]
    if not families:
        raise InputError("runs must contain at least one run; got none.")
    if not grid:
        raise InputError("grid must contain at least one point; got none.")
    latent_count = min(family.latents.size if family.latents.is_finite else latents for family in families)
    tasks_by_family = _build_comparable_tasks(families, overrides, grid)
    if episodes is None:
        is_jittable = tasks_by_family[0][0].env_factory.is_jittable
        episodes = _DEFAULT_JAX_ENV_EPISODES if is_jittable else _DEFAULT_HOST_ENV_EPISODES
    results: list[tuple[Family, EvaluationData]] = []
    repeats_selection = []
    for family, tasks in zip(families, tasks_by_family, strict=True):
        with Evaluator(tasks[0], family.policy, deterministic=deterministic) as evaluator:
            for task, context in zip(tasks, _merge_contexts(overrides, grid), strict=True):
                # The tasks differ only in their context ranges, so they can share the env instances.
                evaluator.task = task
                data = collect_evaluation_data(family, evaluator, latent_count, episodes, seed)
                results.append((family, data.truncate(latent_count, episodes)))
                other_env = describe_other_env(family, task, overrides | {"context": context})
                repeats_selection.append(not deterministic and other_env == family.summary.get("selected_in"))
    evaluations = compare_evaluations(results, floor, identification_episodes, repeats_selection)
    evaluations[-1].notes.extend(list_config_differences(families))
    return evaluations


@use_process_settings()
@validate_arguments
def tournament(
    runs: SkipValidation[Sequence[FamilySource]],
    *,
    games: GameCount = 1000,
    latents: LatentCount = 32,
    seed: Seed = 0,
    **overrides: Unpack[EnvOverrides],
) -> Tournament:
    """Run the round robin of the ADAP supplement in the first run's environment, which must have two agents.

    Args:
        games: Episodes for each ordered pair of families, after both have selected a latent.
        latents: The number of candidate latents from which each family selects.
    """
    families = [load(run) for run in runs]
    if len(families) < 2:
        raise InputError(f"runs must contain at least two runs for a tournament; got {len(families)}.")
    task = build_task_with_overrides(families[0], overrides, "tournament")
    if task.spec.agents != 2:
        raise InputError(f"A tournament requires an environment with two agents; {task.name} has {task.spec.agents}.")
    with Evaluator(task, *(family.policy for family in families), max_num_envs=_TOURNAMENT_NUM_ENVS) as evaluator:
        return run_round_robin(evaluator, games, latents, seed)


def _merge_contexts(overrides: EnvOverrides, grid: Sequence[ContextRanges | None]) -> list[ContextRanges]:
    return [{**(overrides.get("context") or {}), **(point or {})} for point in grid]


def _build_comparable_tasks(
    families: Sequence[Family], overrides: EnvOverrides, grid: Sequence[ContextRanges | None]
) -> list[list[Task]]:
    """Return each family's task at each point of `grid`. All use the first family's features by default."""
    first_family = families[0]
    shared_features = (
        overrides.get("features") or get_user_callables(first_family).features or first_family.config["features"]
    )
    contexts = _merge_contexts(overrides, grid)
    tasks_by_family: list[list[Task]] = []
    for family in families:
        family_overrides = overrides if family is first_family else overrides | {"features": shared_features}
        tasks = [
            build_task_with_overrides(family, family_overrides | {"context": context}, "eval") for context in contexts
        ]
        tasks_by_family.append(tasks)
        expected_features = tasks_by_family[0][0].feature_names
        if tasks[0].feature_names != expected_features:
            raise InputError(
                f"The runs have different features, so they cannot be compared: expected {expected_features!r:.200}; "
                f"got {tasks[0].feature_names!r:.200}. Give one --env for all."
            )
    return tasks_by_family
