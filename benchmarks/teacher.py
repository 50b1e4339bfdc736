"""Count the steps until the anchor's return on LunarLander reaches 200, with and without a teacher.

pip install 'gymnasium[box2d]'
python benchmarks/teacher.py [--teachers policy demonstrations none] [--seeds 0 1 2] [--steps N] [--sac] [--select]

The teacher is Gymnasium's `heuristic`. Steps include those of the cloning stage, but not the demonstrations.
Returns come from separate episodes with sampled actions.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.box2d.lunar_lander import heuristic

import manyways

TARGET_RETURN = 200
EPISODES = 32
DEMONSTRATION_EPISODES = 32
EVALUATION_INTERVAL = 20_000  # steps
EVALUATION_SEED = 10**6


def record_demonstrations(env: gymnasium.Env, teacher: Callable[[np.ndarray], Any], path: Path) -> float:
    """Save the teacher's episodes at `path`, and return their mean return."""
    observations = []
    actions = []
    total_reward = 0.0
    for seed in range(DEMONSTRATION_EPISODES):
        observation, _ = env.reset(seed=seed)
        is_over = False
        while not is_over:
            observations.append(observation)
            actions.append(teacher(observation))
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            total_reward += float(reward)
            is_over = terminated or truncated
    np.savez(path, observations=observations, actions=actions)
    return total_reward / DEMONSTRATION_EPISODES


def measure_anchor_return(family: manyways.Family, env_id: str) -> float:
    envs = gymnasium.make_vec(env_id, EPISODES, vectorization_mode="sync")
    observations, _ = envs.reset(seed=EVALUATION_SEED)
    rng = np.random.default_rng(EVALUATION_SEED)
    returns = np.zeros(EPISODES)
    is_running = np.ones(EPISODES, bool)
    while is_running.any():
        actions = family.act_batch(observations, family.policy.spec.latents.anchor, rng=rng)
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        returns += is_running * rewards
        is_running &= ~(terminated | truncated)
    envs.close()
    return round(float(returns.mean()), 1)


def run_trial(teacher_kind: str, seed: int, arguments: argparse.Namespace, directory: Path) -> dict[str, object]:
    env_id = "LunarLanderContinuous-v3" if arguments.sac else "LunarLander-v3"
    env = gymnasium.make(env_id)
    policy = partial(heuristic, env)
    path = directory / "demonstrations.npz"
    teacher_return = record_demonstrations(env, policy, path)
    returns_by_step: dict[int, float] = {}

    def evaluate_anchor(update: manyways.TrainingUpdate) -> None:
        steps = update.metrics["steps"]
        is_due = not returns_by_step or steps - max(returns_by_step) >= EVALUATION_INTERVAL
        is_target_reached = max(returns_by_step.values(), default=0) >= TARGET_RETURN
        if (is_due and not is_target_reached) or update.metrics["progress"] == 1:
            returns_by_step[steps] = measure_anchor_return(update.family, env_id)
            print(f"{steps:,} steps: anchor return {returns_by_step[steps]}", file=sys.stderr)

    start_time = time.perf_counter()
    family = manyways.train(
        env_id,
        teacher={"policy": policy, "demonstrations": path, "none": None}[teacher_kind],
        steps=arguments.steps,
        seed=seed,
        settings={"learner": "sac" if arguments.sac else "ppo"} | ({} if arguments.select else {"offer": 0}),
        callback=evaluate_anchor,
        progress=False,
    )
    return {
        "env": env_id,
        "teacher": teacher_kind,
        "seed": seed,
        "teacher_return": round(teacher_return, 1),
        "steps_to_target": next((steps for steps, value in returns_by_step.items() if value >= TARGET_RETURN), None),
        "anchor_returns": returns_by_step,
        "member_returns": {name: member.mean_return for name, member in family.members.items()},
        "seconds": round(time.perf_counter() - start_time),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    teacher_kinds = ["policy", "demonstrations", "none"]
    parser.add_argument("--teachers", nargs="+", choices=teacher_kinds, default=teacher_kinds)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--sac", action="store_true", help="use SAC, on LunarLanderContinuous")
    parser.add_argument("--select", action="store_true", help="select members when training ends")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for teacher_kind in arguments.teachers:
            for seed in arguments.seeds:
                print(json.dumps(run_trial(teacher_kind, seed, arguments, Path(directory))), flush=True)


if __name__ == "__main__":
    main()
