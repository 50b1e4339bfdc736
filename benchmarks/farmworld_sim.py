"""Farmworld's simulation speed under a random policy, including observations and resets.

    python benchmarks/farmworld_sim.py [CASE...] [--num-envs N] [--seconds S]

A step is one action by one living agent. Slots include dead agents, which cost the same. The time includes sampling
actions, noise and initial states. Peak memory is cumulative over the process: run a case alone to measure it.
"""

import argparse
import resource
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
from jax.stages import Wrapped
from jaxtyping import Array, Float, Int, PRNGKeyArray

from manyways.envs.farmworld import PRESETS, Farmworld
from manyways.envs.farmworld.state import State

ROLLOUT_STEPS = 32
_LARGE_COUNTS = {name: {"count": 400} for name in ("agents", "chickens", "towers")}
# Each case's settings, and its default number of environment instances.
CASES: dict[str, tuple[dict[str, Any], int]] = {
    "farmworld": ({}, 256),
    "niche": (PRESETS["farmworld/niche"][1], 256),
    "competitive": (PRESETS["farmworld/competitive"][1], 256),
    "diamond": ({"observation": "diamond"}, 256),
    "rgb": ({"observation": "rgb"}, 64),
    "large": ({"rows": 100, "columns": 100, **_LARGE_COUNTS}, 16),
}


def make_rollout(env: Farmworld, num_envs: int) -> tuple[Wrapped, Wrapped]:
    spec = env.spec

    def reset(key: PRNGKeyArray) -> State:
        return jax.vmap(lambda key: env.reset(key, {}))(jax.random.split(key, num_envs))

    def step_with_reset(
        state: State, initial_state: State, action: Int[Array, " agents"], noise: Float[Array, " noise"]
    ) -> tuple[State, Any]:
        view = env.view(state)
        state, outcome = env.step(state, action, noise, {})
        is_running = jnp.any(view.alive & ~outcome.terminated)
        return jax.tree.map(lambda old, new: jnp.where(is_running, old, new), state, initial_state), (view, outcome)

    def rollout(state: State, key: PRNGKeyArray) -> tuple[State, PRNGKeyArray, Any, Int[Array, ""]]:
        key, start_key, sample_key = jax.random.split(key, 3)
        initial_state = reset(start_key)
        uniform = jax.random.uniform(sample_key, (ROLLOUT_STEPS, num_envs, spec.agents + spec.noise))
        actions = (uniform[..., : spec.agents] * len(env.actions)).astype(int)
        noise = uniform[..., spec.agents :]

        def scan_step(carry: tuple[State, Any], inputs: Any) -> tuple[Any, Int[Array, ""]]:
            state, outputs = jax.vmap(step_with_reset)(carry[0], initial_state, *inputs)
            return (state, outputs), outputs[0].alive.sum()

        # Carrying each view and outcome out of the loop prevents dead-code elimination.
        shapes = jax.eval_shape(jax.vmap(step_with_reset), state, initial_state, actions[0], noise[0])[1]
        initial_outputs = jax.tree.map(jnp.zeros_like, shapes)
        (state, outputs), live_count = jax.lax.scan(scan_step, (state, initial_outputs), (actions, noise))
        return state, key, outputs, live_count.sum()

    return jax.jit(reset), jax.jit(rollout)


def measure_case(name: str, num_envs: int | None, seconds: float) -> str:
    args, default_num_envs = CASES[name]
    env = Farmworld.parse(args)
    num_envs = num_envs or default_num_envs
    reset, rollout = make_rollout(env, num_envs)
    key = jax.random.key(0)
    state = reset(key)
    start_time = time.perf_counter()
    compiled = rollout.lower(state, key).compile()
    compile_time = time.perf_counter() - start_time
    state, key, *_ = jax.block_until_ready(compiled(state, key))

    steps = 0
    slots = 0
    start_time = time.perf_counter()
    while (elapsed := time.perf_counter() - start_time) < seconds:
        state, key, _, live_count = compiled(state, key)
        steps += int(live_count)
        slots += ROLLOUT_STEPS * num_envs * env.spec.agents
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (
        f"{name:<12}{num_envs:>7}{steps / elapsed / 1e6:>11.2f}{slots / elapsed / 1e6:>11.2f}"
        f"{compile_time:>11.1f}{peak_bytes / 1e9:>9.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--num-envs", type=int)
    parser.add_argument("--seconds", type=float, default=3.0)
    options = parser.parse_args()
    if unknown_cases := set(options.cases) - set(CASES):
        parser.error(f"unknown case {min(unknown_cases)!r}; choose from {', '.join(CASES)}")
    print(f"Device: {jax.devices()[0].device_kind}")
    print(f"{'case':<12}{'envs':>7}{'M steps/s':>11}{'M slots/s':>11}{'compile s':>11}{'peak GB':>9}")
    for name in options.cases or CASES:
        print(measure_case(name, options.num_envs, options.seconds), flush=True)


if __name__ == "__main__":
    main()
