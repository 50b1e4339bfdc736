"""The quality floor: member quality and diversity across tasks, reward scales and floors."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Unpack

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, Shaped

from manyways.api import compare
from manyways.api.env_overrides import EnvOverrides
from manyways.builders.registry import make_built_in_env
from manyways.core.env import Context, Env, Outcome, Spec, View
from manyways.evaluation.diversity import compute_feature_scale, compute_traceability
from manyways.evaluation.evaluator import Episodes
from manyways.evaluation.separation import compute_feature_resolution, compute_separation
from manyways.evaluation.statistics import ReferenceReturns
from manyways.experiments.experiment import (
    MEASUREMENT_SEED,
    TRACEABILITY,
    Experiment,
    Families,
    Overrides,
    Row,
    Table,
    make_evaluator,
)
from manyways.policy.family import Family

IDENTIFICATION_ACCURACY = "Identified, %"
FLOORS = (0.95, 0.8, 0.6)
ENV_METHOD_PAIRS = list(itertools.product(("point", "cartpole"), ("adap", "duplex")))

_REWARD_FACTORS = (1000, 0.001)
_SAMPLED_LATENT_COUNT = 16
_MEMBER_COUNT = 6
_JAX_EPISODES = 256
_HOST_EPISODES = 16
_NEGLIGIBLE_FLOOR = 0.01  # includes almost every latent in the diversity metrics
_QUALITY_PROTOCOL = (
    f"A member is confirmed, and one of {_SAMPLED_LATENT_COUNT} latents from `family.sample` meets the floor, if the "
    f"95% interval of its quality reaches 0.9 on held-out episodes: {_JAX_EPISODES} on a built-in environment and "
    f"{_HOST_EPISODES} elsewhere. Traceability is from one episode. Seconds are for one core."
)


@dataclass(frozen=True)
class ScaledRewardEnv(Env):
    """The built-in environment `name`, with its reward multiplied by `factor`."""

    name: str
    factor: float

    @cached_property
    def inner(self) -> Env:
        env = make_built_in_env(self.name, {})
        assert isinstance(env, Env)
        return env

    @property
    def spec(self) -> Spec:
        return self.inner.spec

    def reset(self, key: PRNGKeyArray, context: Context) -> PyTree:
        return self.inner.reset(key, context)

    def view(self, state: PyTree) -> View:
        return self.inner.view(state)

    def step(
        self, state: PyTree, action: Shaped[Array, "agents ..."], noise: Float[Array, " noise"], context: Context
    ) -> tuple[PyTree, Outcome]:
        state, outcome = self.inner.step(state, action, noise, context)
        return state, outcome._replace(reward=self.factor * outcome.reward)


def measure_member_quality(family: Family, baseline: Family | None = None, **overrides: Unpack[EnvOverrides]) -> Row:
    """Measure quality on episodes that selection did not use. Any other agents are sampled from `family`.

    If `baseline` is given, the row also has the anchor's quality relative to the baseline's anchor.
    A family whose selection was skipped has no selection time.
    """
    results = _evaluate_groups(family, baseline, overrides)
    (random_returns,) = results["random"].returns
    (anchor_returns,) = results["anchor"].returns
    reference = ReferenceReturns(random_returns, anchor_returns)
    floor = family.config["quality"]

    def compute_upper_bounds(episodes: Episodes) -> Float[np.ndarray, " latents"]:
        half_widths = [reference.compute_quality_half_width(returns) for returns in episodes.returns]
        return reference.compute_quality(episodes.returns) + half_widths

    member_features = results["members"].features / compute_feature_scale(*results.values())
    row: Row = {
        "Members": len(family.members),
        "Confirmed": int((compute_upper_bounds(results["members"]) >= floor).sum()),
        "Latents, %": 100 * (compute_upper_bounds(results["sampled"]) >= floor).mean(),
        "Without the interval, %": 100 * (reference.compute_quality(results["sampled"].returns) >= floor).mean(),
        TRACEABILITY: 100 * compute_traceability(member_features) if len(family.members) > 1 else math.nan,
        **_measure_identification(family, results["members"], results["random"]),
        "Anchor": anchor_returns.mean(),
    }
    if baseline is not None:
        (baseline_quality,) = reference.compute_quality(results["baseline"].returns)
        row["Anchor on plain's scale"] = 1 / baseline_quality
    selection_seconds = family.summary.get("selection_seconds", math.nan)
    return row | {"Training, s": family.summary["seconds"], "Choosing, s": selection_seconds}


def _measure_identification(family: Family, member_episodes: Episodes, random_episodes: Episodes) -> Row:
    """Return the accuracy of identifying a member from as many episodes as the family's selection required."""
    episode_count = family.summary.get("identification_episodes", 1)
    accuracy = math.nan
    if len(family.members) > 1:
        resolution = compute_feature_resolution([member_episodes], random_episodes)
        separation = compute_separation(member_episodes.features, resolution, episode_count)
        accuracy = separation.compute_accuracy(list(range(len(family.members))))
    return {"Identification episodes": episode_count, IDENTIFICATION_ACCURACY: 100 * accuracy}


def _evaluate_groups(family: Family, baseline: Family | None, overrides: EnvOverrides) -> dict[str, Episodes]:
    member_latents = np.array([member.latent for member in family.members.values()], np.float32)
    other_families = [] if baseline is None else [baseline]
    with make_evaluator(family, *other_families, **overrides) as evaluator:
        groups = {
            "sampled": evaluator.assign_policy(0, family.sample(_SAMPLED_LATENT_COUNT, seed=0)),
            "members": evaluator.assign_policy(0, member_latents.reshape(-1, family.latents.size)),
            "anchor": evaluator.assign_policy(0, np.array([family.anchor])),
            "random": evaluator.assign_random_policy(),
        }
        if baseline is not None:
            groups["baseline"] = evaluator.assign_policy(1, np.array([baseline.anchor]))
        episode_count = _JAX_EPISODES if evaluator.task.env_factory.is_jittable else _HOST_EPISODES
        return evaluator.evaluate_groups(groups, episode_count, MEASUREMENT_SEED)


def _measure_defaults(families: Families, envs: Sequence[str]) -> Table:
    return {env: measure_member_quality(families[env], baseline=families[f"{env}, plain"]) for env in envs}


def _measure_on_unscaled_reward(families: Families) -> Table:
    return {
        label: measure_member_quality(family, env=family.config["env_args"]["name"])
        for label, family in families.items()
    }


def _measure_floors(families: Families) -> Table:
    table = {}
    for env, method in ENV_METHOD_PAIRS:
        labels = [f"{env}, {method}, {floor}" for floor in FLOORS]
        evaluations = compare([families[label] for label in labels], floor=_NEGLIGIBLE_FLOOR)
        for label, evaluation in zip(labels, evaluations, strict=True):
            qualities = [latent.quality or 0 for latent in evaluation.latents]
            table[label] = {
                "Mean quality": float(np.mean(qualities)),
                "Lowest quality": min(qualities),
                "Nearest distance": evaluation.diversity.nearest_distance if evaluation.diversity else 0,
            }
    return table


def _make_defaults_experiment(question: str, envs: Sequence[str]) -> Experiment:
    runs: dict[str, Overrides] = {}
    for env in envs:
        runs[env] = {"env": env, "offer": _MEMBER_COUNT}
        runs[f"{env}, plain"] = {"env": env, "method": "plain"}
    return Experiment(
        question=question,
        protocol=f"ADAP with the defaults of a new run. {_QUALITY_PROTOCOL} Identified is the accuracy of identifying "
        "a member from as many episodes as selection required.",
        runs=runs,
        measure=partial(_measure_defaults, envs=envs),
        follows_defaults=True,
    )


EXPERIMENTS = {
    "defaults": _make_defaults_experiment(
        "Do default settings give good, distinct members on the built-in environments?",
        envs=("cartpole", "farmworld", "soccer"),
    ),
    "defaults-gymnasium": _make_defaults_experiment(
        "Do default settings give good, distinct members on Gymnasium's tasks? This needs gymnasium[box2d,mujoco].",
        envs=("Acrobot-v1", "Pendulum-v1", "LunarLander-v3", "Hopper-v5"),
    ),
    "reward-scale": Experiment(
        question="Are members still good and distinct when the reward is multiplied by 1,000 or by 0.001?",
        protocol=f"Measured on the unscaled reward. {_QUALITY_PROTOCOL}",
        runs={
            f"{env}, {method}, {factor}": {
                "env": f"{__name__}:{ScaledRewardEnv.__name__}",
                "env_args": {"name": env, "factor": factor},
                "method": method,
                "offer": _MEMBER_COUNT,
            }
            for env, method in ENV_METHOD_PAIRS
            for factor in _REWARD_FACTORS
        },
        measure=_measure_on_unscaled_reward,
    ),
    "floors": Experiment(
        question="Does a lower floor give more diversity?",
        protocol="The last number of a row's label is its floor. The distance is to the nearest other latent, on one "
        "feature scale.",
        runs={
            f"{env}, {method}, {floor}": {"env": env, "method": method, "quality": floor}
            for env, method in ENV_METHOD_PAIRS
            for floor in FLOORS
        },
        measure=_measure_floors,
    ),
}
