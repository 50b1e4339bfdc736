"""Car steps per second of the racing simulator (observation and step), by track length and traffic.

Run: python benchmarks/racing_sim.py [--num-envs N]
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from manyways.envs.racing import Racing, State

STEPS = 100
CONTEXT = {"grip": 1.0, "power": 1.0}


def write_track(directory: Path, kilometers: float) -> str:
    """Write a ring with a sinusoidal radius, about `kilometers` long, and return its path."""
    angle = np.linspace(0, 2 * np.pi, round(200 * kilometers), endpoint=False)
    radius = 1000 * kilometers / (2 * np.pi) + 10 * np.sin(round(5 * kilometers) * angle)
    width = np.full_like(angle, 6.0)
    path = directory / f"{kilometers}.csv"
    table = np.column_stack([radius * np.cos(angle), radius * np.sin(angle), width, width])
    np.savetxt(path, table, delimiter=",", header="x_m,y_m,w_tr_right_m,w_tr_left_m")
    return str(path)


def measure_step_rate(env: Racing, num_envs: int) -> tuple[float, float]:
    """Return the compile time in seconds and the median step rate, counting only the agent's car."""

    def step(state: State, action: Float[Array, "1 2"]) -> tuple[State, Any]:
        state, outcome = env.step(state, action, jnp.zeros(0), CONTEXT)
        return state, (env.view(state).obs, outcome)

    states = jax.jit(jax.vmap(lambda key: env.reset(key, CONTEXT)))(jax.random.split(jax.random.key(0), num_envs))
    actions = np.random.default_rng(0).uniform(-1, 1, (STEPS, num_envs, 1, 2)).astype(np.float32)
    start_time = time.perf_counter()
    rollout = jax.jit(lambda *inputs: jax.lax.scan(jax.vmap(step), *inputs)).lower(states, actions).compile()
    compile_seconds = time.perf_counter() - start_time
    seconds = []
    for _ in range(9):
        start_time = time.perf_counter()
        jax.block_until_ready(rollout(states, actions))
        seconds.append(time.perf_counter() - start_time)
    return compile_seconds, STEPS * num_envs / float(np.median(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-envs", type=int, default=1024)
    num_envs = parser.parse_args().num_envs
    print("track km  rivals  compile s  M car steps/s")
    with tempfile.TemporaryDirectory() as directory:
        for rivals in (0, 8):
            for kilometers in (1, 5, 25):
                env = Racing.parse({"track": write_track(Path(directory), kilometers), "rivals": rivals})
                compile_seconds, rate = measure_step_rate(env, num_envs)
                print(f"{kilometers:8}  {rivals:6}  {compile_seconds:9.1f}  {rate / 1e6:13.2f}", flush=True)


if __name__ == "__main__":
    main()
