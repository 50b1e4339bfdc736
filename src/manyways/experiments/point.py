"""Ablations of DUPLEX's four components, on a task whose good routes are known."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

import gymnasium
import numpy as np
from jaxtyping import Float

from manyways.api import evaluate, make
from manyways.envs.point import GOOD_ROUTES, route
from manyways.experiments.experiment import Claim, Experiment, Overrides, Row, Table, make_variants, measure_each
from manyways.policy.family import Family

GOOD_ROUTE_COUNT = "Good routes"
LOWEST_RETURN = "Lowest return"

_ROUTE_EPISODES = 15
_MIN_RETURN_DIFFERENCE = 0.5
# PPO has one critic and no entropy term in its values, so only these two ablations apply to it.
_PPO_ABLATIONS: dict[str, Overrides] = {
    "without chi": {"duplex.factor": "fixed"},
    "without the gate": {"duplex.gate": False},
}
_SAC_ABLATIONS: dict[str, Overrides] = _PPO_ABLATIONS | {
    "without entropy in psi": {"duplex.successor_entropy": False},
    "without averaged twins": {"duplex.average_twins": False},
}
_BASELINES = {"SMERL": {"method": "smerl"}, "DIAYN": {"method": "diayn"}}


def _find_most_common_route(env: gymnasium.Env, family: Family, latent: Float[np.ndarray, " latent"]) -> str | None:
    rng = np.random.default_rng(0)
    route_counts = Counter[str | None]()
    for seed in range(_ROUTE_EPISODES):
        obs, info = env.reset(seed=seed)
        positions = []
        done = False
        while not done:
            action = family.act(obs, latent, context=info["context"], rng=rng)
            obs, _, terminated, truncated, info = env.step(action)
            positions.append(obs[:2])
            done = terminated or truncated
        route_counts[route(np.array(positions))] += 1
    ((most_common_route, _),) = route_counts.most_common(1)
    return most_common_route


def measure_routes(family: Family) -> Row:
    evaluation = evaluate(family, episodes=64)
    env = make("point")
    routes = [_find_most_common_route(env, family, member.latent) for member in evaluation.latents]
    routes_above_floor = {
        name
        for name, member in zip(routes, evaluation.latents, strict=True)
        if (member.quality or 0) >= evaluation.floor
    }
    return {
        GOOD_ROUTE_COUNT: len(routes_above_floor & set(GOOD_ROUTES)),
        "In the mud": routes.count("mud"),
        LOWEST_RETURN: min(member.mean_return or 0 for member in evaluation.latents),
    }


def _duplex_outperforms(table: Table, label: str) -> bool:
    """Whether DUPLEX has more good routes than the run `label`, or as many and a clearly higher lowest return."""
    duplex = table["DUPLEX"]
    other = table[label]
    if duplex[GOOD_ROUTE_COUNT] != other[GOOD_ROUTE_COUNT]:
        return duplex[GOOD_ROUTE_COUNT] > other[GOOD_ROUTE_COUNT]
    return duplex[LOWEST_RETURN] > other[LOWEST_RETURN] + _MIN_RETURN_DIFFERENCE


def _make_ablation_experiment(learner: str, recipe: str, ablations: Mapping[str, Overrides]) -> Experiment:
    return Experiment(
        question=f"On {learner}, do members take different good routes, and which of DUPLEX's components matter?",
        protocol="Four members, with wind as the context. There are four good routes, and the maximum return is 8.5. "
        "A route counts if it is the most common one of a member that meets the floor of 0.9.",
        runs=make_variants({"env": recipe}, {"DUPLEX": {}, **ablations, **_BASELINES, "plain": {"method": "plain"}}),
        measure=measure_each(measure_routes),
        claims=tuple(
            Claim("DUPLEX", f"DUPLEX does better than {label}", partial(_duplex_outperforms, label=label))
            for label in (*ablations, *_BASELINES)
        ),
    )


EXPERIMENTS = {
    "point-ppo": _make_ablation_experiment("PPO", "point/routes", _PPO_ABLATIONS),
    "point-sac": _make_ablation_experiment("SAC", "point/routes-sac", _SAC_ABLATIONS),
}
