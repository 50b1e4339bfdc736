import os
import subprocess
import sys
from pathlib import Path

import pytest

import manyways

# JAX fixes its devices when it starts, so simulated devices need their own process.
FOUR_DEVICE_SCRIPT = """
import sys, jax, numpy as np
from probes import SMALL_PPO, SMALL_SAC, train_iterations
from manyways.numerics.jax_config import use_jax_settings
settings, iterations = (SMALL_PPO, 3) if sys.argv[1] == "ppo" else (SMALL_SAC, 6)
with use_jax_settings():
    one, four = (train_iterations("point", iterations, settings | {"devices": n, "quality": 0}) for n in (1, 4))
assert [shard.data.shape for shard in four.rollout_state.slots.env_step.addressable_shards] == [(4,)] * 4
jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-3), one.policy.actor, four.policy.actor)
assert np.abs(four.policy.actor.network.head.bias).max() > 0.01
"""


@pytest.mark.parametrize("learner", ["ppo", "sac"])
def test_a_run_sharded_over_four_devices_equals_a_run_on_one(learner):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", FOUR_DEVICE_SCRIPT, learner]
    subprocess.run(command, env=environment, cwd=Path(__file__).parent.parent, check=True)


@pytest.mark.parametrize(
    ("env", "devices", "message"),
    [
        ("cartpole", 64, "JAX finds"),
        ("cartpole", 3, "ppo.envs must be divisible by devices=3"),
        ("CartPole-v1", 2, "requires a JAX environment"),
    ],
)
def test_an_unusable_device_count_is_rejected(env, devices, message):
    with pytest.raises(manyways.InputError, match=message):
        manyways.train(env, settings={"devices": devices}, progress=False)
