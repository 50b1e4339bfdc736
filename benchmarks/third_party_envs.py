"""Compare manyways' rollouts with JaxMARL, gymnax, Brax, MuJoCo Playground and EnvPool, step by step.

python benchmarks/third_party_envs.py DIRECTORY [LIBRARY...]

Each library gets its own virtual environment in DIRECTORY. The collector runs an episode of seeded random actions,
and the library's own `reset` and `step` then replay them. Observations, rewards, masks and the last step must agree.
"""

import importlib.metadata
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from virtual_envs import create_virtual_env

from manyways.builders.run_spec import resolve_run_spec
from manyways.core.task import Task
from manyways.core.transition import Transition
from manyways.numerics.jax_config import use_jax_settings
from manyways.rollout.collector import make_collector
from manyways.rollout.random_rollouts import iterate_random_rollouts, sample_contexts

CHUNK_STEPS = 25
TOLERANCE = 1e-3  # a batched program rounds differently
FIXED_KEY = np.array([0, 7], np.uint32)
# JaxMARL imports six without requiring it, and Brax reads model fields that MuJoCo 4 has removed.
EXTRA_REQUIREMENTS = {"jaxmarl": ["six", "mujoco<4", "mujoco-mjx<4"], "brax": ["mujoco<4", "mujoco-mjx<4"]}
WORKER_FLAG = "--in-this-interpreter"


class LibraryStep(NamedTuple):
    """One step as the library reports it, with a leading axis for the agents."""

    obs: Any  # before the step
    mask: Any
    reward: Any
    done: bool
    truncated: bool | None = None  # None if the library does not distinguish it


Replay = Callable[[Any, list], Iterator[LibraryStep]]


def fix_random_keys(env: Any, method_names: tuple[str, ...]) -> Any:
    """Make the methods ignore their key argument, because each caller derives its keys in its own way."""
    for name in method_names:
        method = getattr(env, name)
        setattr(env, name, lambda key, *arguments, method=method: method(FIXED_KEY, *arguments))
    return env


def make_jaxmarl_env(name: str, is_logged: bool = False) -> Any:
    import jaxmarl
    from jaxmarl.wrappers.baselines import SMAXLogWrapper

    env = fix_random_keys(jaxmarl.make(name), ("reset", "step_env"))
    return SMAXLogWrapper(env) if is_logged else env


def replay_jaxmarl(env: Any, actions: list, mask_method: str | None = None) -> Iterator[LibraryStep]:
    def stack_agents(values: dict) -> np.ndarray:
        return np.stack([values[agent] for agent in env.agents])

    obs, state = env.reset(FIXED_KEY)
    for action in actions:
        mask = mask_method and stack_agents(getattr(env, mask_method)(getattr(state, "env_state", state)))
        next_obs, state, rewards, dones, _ = env.step(FIXED_KEY, state, dict(zip(env.agents, action, strict=True)))
        yield LibraryStep(stack_agents(obs), mask, stack_agents(rewards), dones["__all__"])
        obs = next_obs


def make_gymnax_env(name: str) -> Any:
    import gymnax

    return fix_random_keys(gymnax.make(name)[0], ("reset_env", "step_env"))


def replay_gymnax(env: Any, actions: list) -> Iterator[LibraryStep]:
    obs, state = env.reset(FIXED_KEY, env.default_params)
    for action in actions:
        next_obs, state, reward, terminated, truncated, _ = env.step(FIXED_KEY, state, action[0], env.default_params)
        yield LibraryStep(obs[None], None, reward[None], terminated | truncated, truncated & ~terminated)
        obs = next_obs


def make_brax_env(name: str, **settings: int) -> Any:
    from brax import envs

    env = envs.create(name, backend="spring", **settings)
    fix_random_keys(env.unwrapped, ("reset",))
    return env


def make_playground_env(name: str, **settings: int) -> Any:
    from mujoco_playground import registry

    return fix_random_keys(registry.load(name, config_overrides={"impl": "jax", **settings}), ("reset",))


def replay_brax(env: Any, actions: list) -> Iterator[LibraryStep]:
    step = jax.jit(env.step)
    state = jax.jit(env.reset)(FIXED_KEY)
    for action in actions:
        obs = jax.tree.map(lambda leaf: leaf[None], state.obs)
        state = step(state, action[0])
        yield LibraryStep(obs, None, state.reward[None], state.done > 0, state.info["truncation"] > 0)


def replay_playground(env: Any, actions: list) -> Iterator[LibraryStep]:
    """Playground's own training applies the task's config through Brax's EpisodeWrapper."""
    from brax.envs.wrappers.training import EpisodeWrapper

    return replay_brax(EpisodeWrapper(env, env._config.episode_length, env._config.action_repeat), actions)


def make_envpool_env(name: str, **settings: int) -> Any:
    import envpool

    return envpool.make_gymnasium(name, num_envs=1, seed=0, **settings)


def replay_envpool(env: Any, actions: list) -> Iterator[LibraryStep]:
    """EnvPool ignores the seed of `reset`, so this repeats the calls with which manyways probes an environment."""
    resolve_run_spec({"env": env})
    obs, _ = env.reset()
    for action in actions:
        next_obs, reward, terminated, truncated, _ = env.step(action)
        yield LibraryStep(obs, None, reward, terminated[0] | truncated[0], truncated[0])
        obs = next_obs


replay_smax = partial(replay_jaxmarl, mask_method="get_avail_actions")
CASES: dict[str, list[tuple[partial, Replay]]] = {
    "jaxmarl": [
        (partial(make_jaxmarl_env, "MPE_simple_spread_v3"), replay_jaxmarl),
        (partial(make_jaxmarl_env, "coin_game"), replay_jaxmarl),
        (partial(make_jaxmarl_env, "hanabi"), partial(replay_jaxmarl, mask_method="get_legal_moves")),
        (partial(make_jaxmarl_env, "HeuristicEnemySMAX", is_logged=True), replay_smax),
    ],
    "gymnax": [
        (partial(make_gymnax_env, name), replay_gymnax) for name in ("CartPole-v1", "Pendulum-v1", "Breakout-MinAtar")
    ],
    "brax": [
        (partial(make_brax_env, "inverted_pendulum"), replay_brax),
        (partial(make_brax_env, "reacher", episode_length=20, action_repeat=2), replay_brax),
    ],
    "playground": [
        (partial(make_playground_env, "CartpoleBalance", episode_length=60, action_repeat=2), replay_playground),
    ],
    "envpool": [
        (partial(make_envpool_env, "CartPole-v1"), replay_envpool),
        (partial(make_envpool_env, "FrozenLake-v1"), replay_envpool),
        (partial(make_envpool_env, "Pendulum-v1", max_episode_steps=12_000), replay_envpool),
    ],
}


def collect_episode(task: Task) -> Transition:
    with closing(make_collector(task, 1, CHUNK_STEPS, None)) as collector:
        chunks = list(iterate_random_rollouts(task, collector, sample_contexts(task, collector)))
    steps = jax.tree.map(lambda *fields: np.concatenate(fields), *chunks)
    return jax.tree.map(lambda field: field[steps.valid.any(1)], steps)


def compare_episode(make_env: Callable[[], Any], replay: Replay) -> str:
    """Raise AssertionError at the first step that differs."""
    task = resolve_run_spec({"env": make_env, "rewards": "shared"}).task  # inferring it would compile a rollout
    steps = collect_episode(task)
    assert steps.valid.all(), "an agent left the episode early"
    library_return = 0.0
    for time, expected in enumerate(replay(make_env(), list(map(task.actions.decode, steps.action)))):
        message = f"step {time}"
        expected_obs = task.obs.flatten_batch(jax.device_get(expected.obs), np)
        np.testing.assert_allclose(steps.obs[time], expected_obs, TOLERANCE, TOLERANCE, err_msg=message)
        np.testing.assert_allclose(steps.reward[time], np.ravel(expected.reward), TOLERANCE, TOLERANCE, err_msg=message)
        np.testing.assert_array_equal(None if steps.mask is None else steps.mask[time], expected.mask, message)
        np.testing.assert_array_equal(steps.ended[time], bool(expected.done), message)
        if expected.truncated is not None:
            np.testing.assert_array_equal(steps.truncated[time], bool(expected.truncated), message)
        library_return += float(np.mean(expected.reward))
    ending = "truncated" if steps.truncated[-1].all() else "terminated"
    return f"{len(steps.reward)} equal steps, {ending}, return {steps.earned[-1].mean():.3f} and {library_return:.3f}"


@use_jax_settings()
def compare_library(library: str) -> bool:
    has_passed = True
    for make_env, replay in CASES[library]:
        try:
            result = compare_episode(make_env, replay)
        except AssertionError as error:
            has_passed = False
            result = f"DIFFERENT: {error}"
        version = importlib.metadata.version(library)
        print(f"{library} {version}, {make_env.args[0]} {make_env.keywords or ''}: {result}", flush=True)
    return has_passed


def main(directory: str, *libraries: str) -> bool:
    if directory == WORKER_FLAG:
        return compare_library(*libraries)
    exit_codes = []
    for library in libraries or CASES:
        python = create_virtual_env(Path(directory, library), [library, *EXTRA_REQUIREMENTS.get(library, [])])
        exit_codes.append(subprocess.run([python, __file__, WORKER_FLAG, library]).returncode)
    return not any(exit_codes)


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else 1)
