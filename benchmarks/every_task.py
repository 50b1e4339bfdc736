"""Train for 20 seconds with default settings on each standard task, and check that the family loads and acts.

pip install 'gymnasium[box2d,mujoco,toy-text]' mpe2 'pettingzoo[sisl]'
python benchmarks/every_task.py OUTPUT_DIRECTORY [TASK...]
"""

import subprocess
import sys
import time
from pathlib import Path

import gymnasium

import manyways
from manyways.builders.user_code import import_object

GYMNASIUM_PACKAGES = ("classic_control", "toy_text", "box2d", "mujoco")
PETTINGZOO_ENVS = [
    "mpe2.simple_spread_v4:parallel_env",
    "mpe2.simple_reference_v3:parallel_env",
    "pettingzoo.sisl.pursuit_v6:parallel_env",
]


def list_latest_task_ids() -> list[str]:
    specs = [
        spec
        for spec in gymnasium.registry.values()
        if any(f".{name}." in str(spec.entry_point) for name in GYMNASIUM_PACKAGES)
    ]
    return list({spec.name: spec.id for spec in sorted(specs, key=lambda spec: spec.version)}.values())


def is_action_valid(name: str, family: manyways.Family) -> bool:
    latent = family.sample(1, 0)[0]
    if name in PETTINGZOO_ENVS:
        env = import_object(name)()
        return all(env.action_space(agent).contains(family.act(obs, latent)) for agent, obs in env.reset()[0].items())
    env = gymnasium.make(name)
    obs, info = env.reset()
    return env.action_space.contains(family.act(obs, latent, mask=info.get("action_mask")))


def main() -> None:
    print("| Task | Steps | Learned | Members | Report | Acts | Total seconds |\n" + "|---" * 7 + "|")
    for name in sys.argv[2:] or [*list_latest_task_ids(), *PETTINGZOO_ENVS]:
        run_directory = Path(sys.argv[1], name.partition(":")[0])
        start_time = time.perf_counter()
        command = [sys.executable, "-m", "manyways", "train", name, "--minutes", str(1 / 3), "--out", run_directory]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            print(f"| {name} | failed: {result.stderr.splitlines()[-1]} |", flush=True)
            continue
        seconds = time.perf_counter() - start_time
        family = manyways.load(run_directory)
        cells = [
            name,
            family.summary["steps"],
            family.summary.get("learned", "too short to evaluate"),
            len(family.members),
            (run_directory / "report.html").exists(),
            is_action_valid(name, family),
            round(seconds),
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        for line in result.stderr.splitlines():
            if line.startswith("Warning"):
                print(line, file=sys.stderr)


if __name__ == "__main__":
    main()
