"""Run the exported members in the game. This needs onnxruntime, and neither manyways nor JAX."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from arena import Arena, bot
from gymnasium.spaces import flatten

session = onnxruntime.InferenceSession("opponents.onnx")
metadata = json.loads(Path("opponents.json").read_text())
env = Arena()
rng = np.random.default_rng(0)


def run_episode(latent: list[float], seed: int) -> float:
    observations, infos = env.reset(seed=seed)
    memory = np.zeros((1, metadata["inputs"]["memory"]["size"]), np.float32)
    episode_return = 0.0
    while env.agents:
        inputs = {
            "obs": np.float32([flatten(env.observation_space("red"), observations["red"])]),
            "mask": np.bool_([observations["red"]["action_mask"]]),
            "latent": np.float32([latent]),
            "noise": rng.random((1, metadata["inputs"]["noise"]["size"]), np.float32),
            "memory": memory,
        }
        action, memory = session.run(["action", "next_memory"], inputs)
        red_action = {part["key"]: int(action[0, part["start"]]) for part in metadata["action"]}
        blue_action = bot(observations["blue"], infos["blue"])
        observations, rewards, _, _, infos = env.step({"red": red_action, "blue": blue_action})
        episode_return += rewards["red"]
    return episode_return


for name, member in metadata["members"].items():
    returns = [run_episode(member["latent"], seed) for seed in range(100)]
    print(f"{name}: {np.mean(returns):.1f} per episode; training measured {member['mean_return']:.1f}")
