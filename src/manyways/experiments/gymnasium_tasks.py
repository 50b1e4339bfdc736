"""Experiments on third-party Gymnasium and PettingZoo environments."""

import math
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

from manyways.api import evaluate, export
from manyways.core.errors import import_extra
from manyways.experiments.experiment import (
    RETURN,
    TRACEABILITY,
    Claim,
    Experiment,
    Row,
    Table,
    make_variants,
    measure_each,
)
from manyways.policy.family import Family

SIGMA = "Sigma"
_SMOOTHED_RUN = "b = 0.05"
_UNSMOOTHED_RUN = "b = 0"

_MAX_SIGMA_RATIO = 0.8
_CARTPOLE_EPISODES = 30
_SIMPLE_SPREAD_ENV = "mpe2.simple_spread_v4:parallel_env"
_SIMPLE_SPREAD_DUPLEX = {
    "method": "duplex",
    "members": 4,
    "quality": 0.7,
    "steps": 400_000,
    "ppo.gamma": 0.9,
    "ppo.gae_lambda": 0.8,
}


def positions_only() -> gymnasium.Env:
    """Return CartPole-v1 without the velocity observations. Stored configs refer to this function by name."""
    env = gymnasium.make("CartPole-v1", disable_env_checker=True)
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[::2], gymnasium.spaces.Box(-5, 5, (2,)))


def _measure_exported_return(family: Family) -> float:
    """Return the anchor's mean return when it is exported and run in ONNX Runtime."""
    with tempfile.TemporaryDirectory() as directory:
        path = export(family, Path(directory) / "cartpole.onnx", member=family.anchor)
        session = import_extra("onnxruntime", "onnx").InferenceSession(path)
    input_sizes = {model_input.name: model_input.shape[1] for model_input in session.get_inputs()}
    state_names = ["memory"] if "memory" in input_sizes else []
    output_names = ["action", *(f"next_{name}" for name in state_names)]
    env = positions_only()
    rng = np.random.default_rng(0)
    total_reward = 0.0
    for seed in range(_CARTPOLE_EPISODES):
        obs, _ = env.reset(seed=seed)
        state = [np.zeros((1, input_sizes[name]), np.float32) for name in state_names]
        done = False
        while not done:
            noise = rng.random((1, input_sizes["noise"]), np.float32)
            inputs = {"obs": obs[None], "noise": noise, **dict(zip(state_names, state, strict=True))}
            action, *state = session.run(output_names, inputs)
            obs, reward, terminated, truncated, _ = env.step(action[0])
            total_reward += float(reward)
            done = terminated or truncated
    return total_reward / _CARTPOLE_EPISODES


def _measure_partially_observed_cartpole(family: Family) -> Row:
    evaluation = evaluate(family, episodes=_CARTPOLE_EPISODES, latents=4, env=positions_only)
    return {
        "Latents": evaluation.mean_return,
        "Anchor": evaluation.anchor_return or 0,
        "Exported anchor": _measure_exported_return(family),
    }


def _measure_simple_spread(family: Family) -> Row:
    evaluation = evaluate(family, episodes=48, latents=4, env=_SIMPLE_SPREAD_ENV, floor=0.01)
    diversity = evaluation.member_diversity
    return {
        "Latents": evaluation.mean_return,
        "Anchor": evaluation.anchor_return or 0,
        "Random policy": evaluation.random_return,
        "Members": len(family.members),
        TRACEABILITY: 100 * diversity.traceability if diversity else math.nan,
    }


def _measure_action_std(family: Family) -> Row:
    return {
        SIGMA: np.exp(family.policy.actor.log_std).mean(),
        RETURN: evaluate(family, episodes=16, latents=16).mean_return,
    }


def _sigma_is_lower_without_smoothing(table: Table) -> bool:
    return table[_UNSMOOTHED_RUN][SIGMA] <= _MAX_SIGMA_RATIO * table[_SMOOTHED_RUN][SIGMA]


EXPERIMENTS = {
    "smoothing": Experiment(
        question="Without smoothing, does ADAP shrink a Gaussian policy's standard deviation?",
        protocol="Pendulum-v1 with a fixed alpha of 0.2 and no floor. Sigma starts at 0.61 and is read after 300k "
        "steps. Returns are over 16 episodes of 16 latents.",
        runs=make_variants(
            {"env": "Pendulum-v1", "steps": 300_000, "quality": 0, "adap.alpha": 0.2},
            {_SMOOTHED_RUN: {}, _UNSMOOTHED_RUN: {"adap.smoothing": 0}, "plain": {"method": "plain"}},
        ),
        measure=measure_each(_measure_action_std),
        claims=(
            Claim("ADAP", "Without smoothing, sigma ends at least a fifth lower", _sigma_is_lower_without_smoothing),
        ),
    ),
    "spread": Experiment(
        question="Does mpe2's simple_spread_v4, unchanged, learn and give distinct members? This needs mpe2.",
        protocol="Returns and traceability are over 48 held-out episodes. DUPLEX has four members and a floor of 0.7. "
        "The reward is shared, so a member and the random policy each control the whole team.",
        runs=make_variants(
            {"env": _SIMPLE_SPREAD_ENV, "offer": 6}, {"DUPLEX": _SIMPLE_SPREAD_DUPLEX, "ADAP, axes = false": {}}
        ),
        measure=measure_each(_measure_simple_spread),
    ),
    "history": Experiment(
        question="Is CartPole-v1 solved with its velocities hidden, and does the exported file get the same return?",
        protocol=f"Returns over {_CARTPOLE_EPISODES} episodes. Gymnasium counts 475 as solved.",
        runs=make_variants(
            {"env": f"{__name__}:{positions_only.__name__}", "steps": 400_000, "ppo.gamma": 0.99},
            {"history = 4": {"history": 4}, "none": {}},
        ),
        measure=measure_each(_measure_partially_observed_cartpole),
    ),
}
