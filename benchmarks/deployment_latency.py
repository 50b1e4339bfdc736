"""Microseconds at width 64: an action in exported C against onnxruntime, and `act_batch` against a loop over `act`.

python benchmarks/deployment_latency.py
"""

import subprocess
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from gymnasium import spaces

import manyways
from manyways.core.action_layout import ActionLayout
from manyways.core.latents import Ball
from manyways.core.observation_layout import ObsLayout
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec

BATCH_SIZE = 500
OBS_SIZE = 8
C_PROGRAM = """
#include <stdio.h>
#include <time.h>
#include "bot.h"
float obs[BOT_OBS_SIZE], latent[BOT_LATENT_SIZE] = {0.5f}, noise[BOT_NOISE_SIZE], action[BOT_ACTION_SIZE];
void (*volatile act)(const float *, const float *, const float *, float *) = bot_act;
int main(void) {
    for (int i = 0; i < BOT_NOISE_SIZE; i++) noise[i] = 0.5f;
    for (int i = 0; i < BOT_OBS_SIZE; i++) obs[i] = 0.1f * i;
    for (int repeat = 0; repeat < 15; repeat++) {
        clock_t start = clock();
        for (int call = 0; call < 2000; call++) act(obs, latent, noise, action);
        printf("%f\\n", 1e6 * (clock() - start) / CLOCKS_PER_SEC / 2000);
    }
}
"""


def measure_microseconds(call: Callable[[], object], call_count: int) -> float:
    call()
    return 1e6 * float(np.median(timeit.repeat(call, number=call_count, repeat=15))) / call_count


def build_family(kind: str) -> manyways.Family:
    """The weights are random, because latency does not depend on them."""
    obs = ObsLayout.from_space(spaces.Box(-5, 5, (OBS_SIZE,)), "observation")
    actions = ActionLayout.from_space(spaces.Discrete(4), "action")
    spec = PolicySpec(obs, actions, Ball(3), NetworkSettings.parse({"kind": kind}))
    return manyways.Family(Policy.initialize(spec, np.random.default_rng(0)), {})


def compare_exports(family: manyways.Family, directory: Path) -> str:
    session = onnxruntime.InferenceSession(manyways.export(family, directory / "bot.onnx"))
    inputs = {item.name: np.full((1, item.shape[1]), 0.5, np.float32) for item in session.get_inputs()}
    onnx_latency = measure_microseconds(lambda: session.run(["action"], inputs), 200)
    manyways.export(family, directory / "bot.h")
    (directory / "main.c").write_text(C_PROGRAM)
    subprocess.run(["gcc", "-O2", "-Wall", "-Wextra", "main.c", "-o", "main", "-lm"], cwd=directory, check=True)
    c_latency = np.median([float(line) for line in subprocess.check_output([directory / "main"]).split()])
    return f"onnxruntime {onnx_latency:.1f}, C {c_latency:.2f} ({onnx_latency / c_latency:.1f}x)"


def compare_batching(family: manyways.Family) -> str:
    observations = np.random.default_rng(0).normal(size=(BATCH_SIZE, OBS_SIZE)).astype(np.float32)
    latents = family.sample(BATCH_SIZE, 0)
    loop_latency = measure_microseconds(lambda: list(map(family.act, observations, latents)), 1)
    batch_latency = measure_microseconds(lambda: family.act_batch(observations, latents), 20)
    return f"loop {loop_latency:.0f}, act_batch {batch_latency:.0f} ({loop_latency / batch_latency:.0f}x)"


def main() -> None:
    for kind in ("modulated", "multiplicative", "concatenation"):
        family = build_family(kind)
        with tempfile.TemporaryDirectory() as directory:
            print(f"{kind}: {compare_exports(family, Path(directory))}; {compare_batching(family)}")


if __name__ == "__main__":
    main()
