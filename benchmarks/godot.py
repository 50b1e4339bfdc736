"""Trains the game in examples/godot to distinct members, and compares agent steps per second with godot-rl.

    python benchmarks/godot.py members --out runs/ferry
    python benchmarks/godot.py speed --peer .venv-godot/bin/python

Both need `godot3-server`. The peer's environment has `psutil` and `godot-rl`, which installs Stable-Baselines3. Each
speed measurement is a new process, and leaves out the start and the first iteration. The rate per CPU second counts
the trainer and the game, so it approximates the rate on one idle core even if other programs are running.
"""

import argparse
import contextlib
import json
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

GAME_DIRECTORY = Path(__file__).resolve().parent.parent / "examples" / "godot"
AGENT_COUNT = 32
FIXED_FPS = 60  # manyways's default. Without it, the peer's game would wait for real time.
# PPO's settings in manyways's defaults, and in the peer's own example. Both have two hidden layers of 64 units.
PPO_SETTINGS = {
    "manyways": {"rollout": 128, "epochs": 4, "minibatches": 16},
    "godot-rl": {"rollout": 32, "epochs": 10, "minibatches": 16},
}
HELD_OUT_EPISODES = 32


class Clocks(NamedTuple):
    step_count: int
    wall_seconds: float
    trainer_cpu_seconds: float
    game_cpu_seconds: float


def train_members(output_directory: str, seed: int) -> None:
    import manyways

    start_time = time.perf_counter()
    family = manyways.train(GAME_DIRECTORY / "ferry.toml", out=output_directory, seed=seed, progress=False)
    print(f"{family.summary['steps']:,} steps, selection and report: {time.perf_counter() - start_time:.0f} s")
    print(f"Feature ranges: {family.feature_ranges}")
    evaluation = manyways.evaluate(family, episodes=HELD_OUT_EPISODES, seed=seed + 1)
    print(f"New episodes: random return {evaluation.random_return:.2f}, anchor {evaluation.anchor_return:.2f}")
    for name, member in evaluation.members.items():
        features = ", ".join(f"{feature} {value:.2f}" for feature, value in member.features.items())
        print(f"  {name}: return {member.mean_return:.2f}, quality {member.quality:.2f}, {features}")
    print(evaluation.member_diversity, evaluation.verdict, sep="\n")


def read_clocks(step_count: int) -> Clocks:
    trainer = psutil.Process()
    game_seconds = sum(sum(child.cpu_times()[:2]) for child in trainer.children(recursive=True))
    return Clocks(step_count, time.perf_counter(), time.process_time(), game_seconds)


def time_manyways(settings: dict[str, int], seconds: float) -> list[Clocks]:
    import manyways

    samples = []

    def record_clocks(update: manyways.TrainingUpdate) -> None:
        samples.append(read_clocks(update.metrics["steps"]))
        if samples[-1].wall_seconds - samples[0].wall_seconds > seconds:
            update.stop()

    overrides = {f"ppo.{key}": value for key, value in settings.items()} | {"offer": 0}
    manyways.train(GAME_DIRECTORY / "ferry.toml", settings=overrides, progress=False, callback=record_clocks)
    return samples


def time_peer(settings: dict[str, int], seconds: float) -> list[Clocks]:
    import torch
    from godot_rl.wrappers.stable_baselines_wrapper import StableBaselinesGodotEnv
    from stable_baselines3 import PPO

    torch.set_num_threads(1)  # the fastest for networks this small
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        executable = Path(directory, "ferry.x86_64")  # godot-rl requires this suffix
        executable.write_text(f'#!/bin/sh\nexec {shlex.quote(str(GAME_DIRECTORY / "run.sh"))} "$@"\n')
        executable.chmod(0o700)
        env = StableBaselinesGodotEnv(str(executable), port=port, framerate=FIXED_FPS)
    iteration_steps = AGENT_COUNT * settings["rollout"]
    batch_size = iteration_steps // settings["minibatches"]
    with contextlib.closing(env):
        model = PPO(
            "MultiInputPolicy", env, n_steps=settings["rollout"], n_epochs=settings["epochs"], batch_size=batch_size
        )
        model.learn(iteration_steps)
        samples = [read_clocks(model.num_timesteps)]
        while samples[-1].wall_seconds - samples[0].wall_seconds < seconds:
            model.learn(iteration_steps, reset_num_timesteps=False)
            samples.append(read_clocks(model.num_timesteps))
    return samples


def run_measurement(python: str, library: str, preset: str, seconds: float) -> Clocks:
    with tempfile.NamedTemporaryFile("r") as result:
        command = [python, __file__, "measure", library, preset, str(seconds), result.name]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        first, *_, last = json.load(result)
    return Clocks(*(end - start for start, end in zip(first, last, strict=True)))


def compare_speed(peer_python: str, presets: list[str], round_count: int, seconds: float) -> None:
    for preset in presets:
        print(f"PPO settings of {preset}: {PPO_SETTINGS[preset]}")
        for library, python in [("manyways", sys.executable), ("godot-rl", peer_python)] * round_count:
            steps, wall_seconds, trainer_seconds, game_seconds = run_measurement(python, library, preset, seconds)
            print(
                f"  {library:<9}{steps / wall_seconds:>7,.0f} agent steps/s, "
                f"{steps / (trainer_seconds + game_seconds):>7,.0f} per CPU second; CPU time of a step: trainer "
                f"{1e6 * trainer_seconds / steps:.0f} us, game {1e6 * game_seconds / steps:.0f} us",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    members_parser = subparsers.add_parser("members")
    members_parser.add_argument("--out", required=True)
    members_parser.add_argument("--seed", type=int, default=0)
    speed_parser = subparsers.add_parser("speed")
    speed_parser.add_argument("--peer", required=True, help="the Python of an environment that has godot-rl")
    speed_parser.add_argument("--presets", nargs="+", choices=PPO_SETTINGS, default=list(PPO_SETTINGS))
    speed_parser.add_argument("--rounds", type=int, default=3)
    speed_parser.add_argument("--seconds", type=float, default=4, help="of each measurement")
    measure_parser = subparsers.add_parser("measure", help="one measurement of `speed`")
    for name in ("library", "preset", "seconds", "result_path"):
        measure_parser.add_argument(name)
    arguments = parser.parse_args()
    if arguments.command == "members":
        train_members(arguments.out, arguments.seed)
    elif arguments.command == "speed":
        compare_speed(arguments.peer, arguments.presets, arguments.rounds, arguments.seconds)
    else:
        time_library = time_manyways if arguments.library == "manyways" else time_peer
        samples = time_library(PPO_SETTINGS[arguments.preset], float(arguments.seconds))
        Path(arguments.result_path).write_text(json.dumps(samples))


if __name__ == "__main__":
    main()
