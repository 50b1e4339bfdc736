"""PPO steps per second compared with other libraries, at equal network size, batch and epochs.

    python benchmarks/peers/compare.py --peers .venv-peers/bin/python

Each measurement is a new process. Rounds are interleaved, and the median is shown. Compilation is timed in the first
round, with an empty cache.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HYPERPARAMETERS = {
    "paper": {"envs": 40, "rollout": 100, "epochs": 10, "minibatches": 10, "width": 16},
    "default": {"envs": 32, "rollout": 128, "epochs": 4, "minibatches": 16, "width": 64},
}
# The concatenation network equals the peers': two hidden layers. The multiplicative one adds three matmuls.
MANYWAYS_VARIANTS = [(method, kind) for kind in ("concatenation", "multiplicative") for method in ("plain", "adap")]
PEERS = {"cartpole": {"rejax": 60}, "CartPole-v1": {"sbx": 12, "stable-baselines3": 8}}  # iterations to time


def time_manyways(env: str, method: str, kind: str, hyperparameters: dict[str, int]) -> dict[str, float]:
    import manyways

    rows: list = []
    settings = {f"ppo.{key}": value for key, value in hyperparameters.items() if key != "width"}
    settings |= {
        "network.width": hyperparameters["width"],
        "network.kind": kind,
        "network.critic_activation": "tanh",
        "offer": 0,
    }
    steps = 200 * hyperparameters["envs"] * hyperparameters["rollout"] // (1 if env == "cartpole" else 4)
    manyways.train(env, method=method, steps=steps, settings=settings, progress=rows.append)
    # The first row covers the first iteration, which includes compilation.
    steps_per_second = (rows[-1]["steps"] - rows[0]["steps"]) / (rows[-1]["seconds"] - rows[0]["seconds"])
    return {"warm": steps_per_second, "compile": rows[0]["seconds"]}


def run_measurement(command: list[str], cache: Path) -> dict[str, float]:
    caches = {"JAX_COMPILATION_CACHE_DIR": str(cache), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    result = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="the Python of an environment that has peers/requirements.txt")
    parser.add_argument("--shape", dest="preset", choices=HYPERPARAMETERS, default="paper")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--single", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    hyperparameters = HYPERPARAMETERS[arguments.preset]
    if arguments.single:
        print(json.dumps(time_manyways(*arguments.single, hyperparameters)))
        return
    for env, peers in PEERS.items():
        commands = {}
        for peer, iterations in peers.items() if arguments.peers else ():
            peer_shape = json.dumps(
                hyperparameters | {"steps": iterations * hyperparameters["envs"] * hyperparameters["rollout"]}
            )
            commands[peer] = [arguments.peers, str(Path(__file__).parent / "ppo.py"), peer, peer_shape]
        for method, kind in MANYWAYS_VARIANTS:
            own_command = [sys.executable, __file__, "--shape", arguments.preset, "--single", env, method, kind]
            commands[f"manyways {method}, {kind}"] = own_command
        with tempfile.TemporaryDirectory() as caches:
            rounds = [
                {name: run_measurement(command, Path(caches, name)) for name, command in commands.items()}
                for _ in range(arguments.rounds)
            ]
        rates = {name: statistics.median(results[name]["warm"] for results in rounds) for name in commands}
        print(f"\n{env}, {hyperparameters}")
        for name, rate in rates.items():
            ratios = "  ".join(f"{rate / rates[peer]:5.2f}x {peer}" for peer in peers if peer in rates)
            compile_seconds = rounds[0][name]["compile"]
            print(f"  {name:<34}{rate:>10,.0f} steps/s  compile {compile_seconds:4.1f} s  {ratios}", flush=True)


if __name__ == "__main__":
    main()
