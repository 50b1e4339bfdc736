"""Run one search trial on the damaged robot. It imports no JAX, and may be stopped between trials.

Here the robot is the simulator with a disabled motor. After the last trial, the best gait is written to fallback.json.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from crawler import Crawler

from manyways import Search

SEARCH_PATH = Path("search.json")
search = Search.load(SEARCH_PATH) if SEARCH_PATH.exists() else Search("gaits.json", budget=20, among="members")
session = onnxruntime.InferenceSession("gaits.onnx")
metadata = json.loads(Path("gaits.json").read_text())
robot = Crawler(broken="front_hip")
trial_index = len(search.history)
rng = np.random.default_rng(trial_index)
latent = search.ask()

obs, _ = robot.reset(seed=trial_index)
score = 0.0
fell = False
truncated = False
while not (fell or truncated):
    noise = rng.random((1, metadata["inputs"]["noise"]["size"]), np.float32)
    (action,) = session.run(["action"], {"obs": np.float32([obs]), "latent": latent[None], "noise": noise})[0]
    obs, reward, fell, truncated, _ = robot.step(action)
    score += reward
search.tell(latent, score, failed=fell)
search.save(SEARCH_PATH)

names = {tuple(member["latent"]): name for name, member in metadata["members"].items()}
print(f"Trial {trial_index + 1}: {names[tuple(latent.tolist())]}", "fell" if fell else f"scored {score:.0f}")
if len(search.history) >= search.budget:
    if all(score is None for _, score in search.history):
        raise SystemExit("Every gait fell, so there is no fallback. Train more members, or with a lower quality.")
    best_latent = search.best.tolist()
    Path("fallback.json").write_text(json.dumps({"member": names[tuple(best_latent)], "latent": best_latent}))
