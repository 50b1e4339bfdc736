"""Compare exported members' returns, without manyways, with `eval`. For runs on Gymnasium ids with flat spaces.

python3 -m venv .venv-bare && .venv-bare/bin/pip install onnxruntime numpy gymnasium
python benchmarks/export_returns.py .venv-bare/bin/python RUN...
"""

import json
import subprocess
import sys
import tempfile

import numpy as np

import manyways

EPISODES = 100
ROLLOUT_SCRIPT = """
import importlib.util, json, sys
import gymnasium, numpy as np, onnxruntime
assert not importlib.util.find_spec("jax")
session = onnxruntime.InferenceSession(sys.argv[1] + ".onnx")
metadata = json.load(open(sys.argv[1] + ".json"))
env = gymnasium.make(metadata["env"])
rng = np.random.default_rng(0)
results = {}
for name, member in metadata["members"].items():
    returns = []
    samples = []
    for seed in range(int(sys.argv[2])):
        obs, _ = env.reset(seed=seed)
        done = False
        returns.append(0.0)
        while not done:
            noise = rng.random((1, metadata["inputs"]["noise"]["size"]), np.float32)
            inputs = {"obs": np.float32([obs]), "latent": np.float32([member["latent"]]), "noise": noise}
            action, greedy = session.run(["action", "greedy_action"], inputs)
            samples.append((obs.tolist(), greedy[0].tolist()))
            obs, reward, terminated, truncated, _ = env.step(action[0])
            returns[-1] += float(reward)
            done = terminated or truncated
    results[name] = returns, samples[:: len(samples) // 1000][:1000]
print(json.dumps(results))
"""


def compare_returns(python: str, family: manyways.Family) -> None:
    with tempfile.TemporaryDirectory() as directory:
        manyways.export(family, f"{directory}/bot.onnx")
        output = subprocess.check_output([python, "-I", "-c", ROLLOUT_SCRIPT, f"{directory}/bot", str(EPISODES)])
    members = manyways.evaluate(family, episodes=EPISODES, latents=1).members
    for name, (returns, samples) in json.loads(output).items():
        max_error = max(np.abs(family.act(obs, name, deterministic=True) - greedy).max() for obs, greedy in samples)
        half_width = 2 * np.std(returns) / EPISODES**0.5
        member = members[name]
        print(f"{family.config['env']} {name}: exported {np.mean(returns):.1f} ± {half_width:.1f}", end=", ")
        print(f"eval {member.mean_return:.1f} ± {member.margin:.1f}; greedy actions differ by {max_error:.1g}")


if __name__ == "__main__":
    for run_directory in sys.argv[2:]:
        compare_returns(sys.argv[1], manyways.load(run_directory))
