"""Measure the success rate of a recurrent anchor on two memory tasks, against a feed-forward control.

pip install minigrid
python benchmarks/recurrence.py cue|minigrid [--seeds 0 1 2] [--networks recurrent feed-forward] [--steps N]
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import onnxruntime
from gymnasium import spaces

import manyways

EPISODES = 200
CUE_DELAY = 50
MAX_CUE_STEP = 10
DISTRACTOR_COUNT = 2
FIRST_TEST_SEED = 10**6

ActionFunction = Callable[[Any], Any]


class CueEnv(gymnasium.Env[np.ndarray, np.int64]):
    """A cue of -1 or 1 is shown for one step. 50 steps later a flag asks for it, and the right action earns 1.

    The observation is [cue, flag, Gaussian distractors]. The cue's step is random, so no state is special.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (2 + DISTRACTOR_COUNT,))
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        cue_step = self.np_random.integers(MAX_CUE_STEP)
        self.answer = self.np_random.integers(2)
        self.query_step = cue_step + CUE_DELAY
        self.observations = self.np_random.standard_normal((self.query_step + 2, 2 + DISTRACTOR_COUNT), np.float32)
        self.observations[:, :2] = 0
        self.observations[cue_step, 0] = 2 * self.answer - 1
        self.observations[self.query_step, 1] = 1
        self.step_count = 0
        return self.observations[0], {}

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        is_query = bool(self.step_count == self.query_step)
        self.step_count += 1
        return self.observations[self.step_count], float(is_query and action == self.answer), is_query, False, {}


def make_cue_env() -> gymnasium.Env[Any, Any]:
    return gymnasium.wrappers.TimeLimit(CueEnv(), MAX_CUE_STEP + CUE_DELAY + 1)


def make_minigrid_env() -> gymnasium.Env[Any, Any]:
    return gymnasium.make("minigrid:MiniGrid-MemoryS7-v0")


def start_exported_episode(
    session: onnxruntime.InferenceSession, metadata: dict[str, Any], space: spaces.Space[Any], rng: np.random.Generator
) -> ActionFunction:
    sizes = {name: description["size"] for name, description in metadata["inputs"].items()}
    state = {"memory": np.zeros((1, sizes["memory"]), np.float32)} if "memory" in sizes else {}

    def select_action(obs: Any) -> Any:
        inputs = {"obs": np.float32([spaces.flatten(space, obs)]), "noise": rng.random((1, sizes["noise"]), np.float32)}
        action, *next_state = session.run(["action", *(f"next_{name}" for name in state)], inputs | state)
        state.update(zip(list(state), next_state, strict=True))
        return action[0]

    return select_action


def measure_success_rate(env: gymnasium.Env[Any, Any], start_episode: Callable[[], ActionFunction]) -> float:
    """Return the fraction of episodes that end with a positive reward."""
    successes = 0
    for episode in range(EPISODES):
        select_action = start_episode()
        obs, _ = env.reset(seed=FIRST_TEST_SEED + episode)
        terminated = truncated = False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, _ = env.step(select_action(obs))
        successes += float(reward) > 0
    return successes / EPISODES


def run_trial(make_env: Callable[[], gymnasium.Env[Any, Any]], seed: int, recurrent: bool, steps: int | None) -> str:
    start_time = time.perf_counter()
    settings = {"network.recurrent": recurrent, "offer": 0, "report": False}
    if make_env is make_minigrid_env and not recurrent:
        settings["network.categorical_images"] = True  # as in the recurrent run, so that only the memory differs
    family = manyways.train(make_env, seed=seed, steps=steps, settings=settings, progress=False)
    seconds = time.perf_counter() - start_time
    assert family.anchor is not None
    anchor = family.anchor
    with tempfile.TemporaryDirectory() as directory:
        manyways.export(family, Path(directory, "bot.onnx"), member=anchor)
        session = onnxruntime.InferenceSession(Path(directory, "bot.onnx"))
        metadata = json.loads(Path(directory, "bot.json").read_text())

    env = make_env()
    space = family.policy.spec.obs.space
    agent_rng, export_rng = np.random.default_rng(0), np.random.default_rng(0)
    agent_rate = measure_success_rate(env, lambda: family.agent(anchor, agent_rng).act)
    export_rate = measure_success_rate(env, lambda: start_exported_episode(session, metadata, space, export_rng))
    return f"{family.config['steps']:,} steps in {seconds:.0f} s; success {agent_rate:.1%}, exported {export_rate:.1%}"


if __name__ == "__main__":
    tasks = {"cue": make_cue_env, "minigrid": make_minigrid_env}
    networks = ["recurrent", "feed-forward"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--networks", choices=networks, nargs="+", default=networks)
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    for network in arguments.networks:
        for seed in arguments.seeds:
            result = run_trial(tasks[arguments.task], seed, network == "recurrent", arguments.steps)
            print(f"{arguments.task}, {network}, seed {seed}: {result}", flush=True)
