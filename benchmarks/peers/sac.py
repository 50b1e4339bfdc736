"""Seconds until SBX's SAC passes a return of 3,000 on Walker2d-v5, as the mean of its last ten episodes.

.venv-peers/bin/python benchmarks/peers/sac.py --seed 0 [--defaults]
"""

import argparse
import json
import time

import numpy as np
from sbx import SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

# manyways' hyperparameters: 32 environments, 3 updates per vector step, and an actor update every second one.
TUNED_HYPERPARAMETERS = {
    "gradient_steps": 3,
    "policy_delay": 2,
    "n_steps": 3,
    "learning_rate": 1e-3,
    "tau": 0.02,
    "learning_starts": 5000,
    "ent_coef": "auto_0.05",
    "target_entropy": -4,
    "policy_kwargs": {"layer_norm": True, "net_arch": [128, 128]},
}
TARGET_RETURN = 3000


class StopAtTargetReturn(BaseCallback):
    def __init__(self, minutes: float) -> None:
        super().__init__()
        self.start_time = time.perf_counter()
        self.timeout_seconds = 60 * minutes
        self.best_return = 0.0

    def _on_step(self) -> bool:
        recent_returns = [episode["r"] for episode in self.model.ep_info_buffer or ()]
        self.best_return = max(self.best_return, float(np.mean(recent_returns or [0])))
        return self.best_return < TARGET_RETURN and time.perf_counter() - self.start_time < self.timeout_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--defaults", action="store_true")
    arguments = parser.parse_args()
    callback = StopAtTargetReturn(arguments.minutes)
    env = make_vec_env("Walker2d-v5", 1 if arguments.defaults else 32, seed=arguments.seed)
    model = SAC(
        "MlpPolicy",
        env,
        seed=arguments.seed,
        stats_window_size=10,
        **({} if arguments.defaults else TUNED_HYPERPARAMETERS),
    )
    model.learn(10**9, callback=callback)
    seconds = time.perf_counter() - callback.start_time
    times = {"seconds": round(seconds), "cpu_seconds": round(time.process_time())}
    print(json.dumps(times | {"steps": model.num_timesteps, "best_return": round(callback.best_return)}))


if __name__ == "__main__":
    main()
