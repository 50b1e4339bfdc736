"""Default training on other packages' environments, as they are registered and with no wrapper.

python benchmarks/registered_envs.py TASK MINUTES [OUTPUT_DIRECTORY]

The task's package must be installed. Training stops at MINUTES or at the task's step limit, whichever is first.
"""

import sys
import time
from typing import Any

import manyways

MAX_STEPS = 2_000_000


def make_knights_archers_zombies() -> Any:
    from pettingzoo.butterfly import knights_archers_zombies_v11

    return knights_archers_zombies_v11.parallel_env()


def make_smax() -> Any:
    import jaxmarl
    from jaxmarl.environments.smax import map_name_to_scenario

    return jaxmarl.make("HeuristicEnemySMAX", scenario=map_name_to_scenario("3m"))


def make_go1() -> Any:
    from mujoco_playground import registry

    return registry.load("Go1Handstand", config_overrides={"impl": "jax"})


TASKS: dict[str, tuple[Any, dict[str, Any]]] = {
    "doorkey": ("minigrid:MiniGrid-DoorKey-5x5-v0", {}),
    "highway": ("highway_env:highway-fast-v0", {}),
    "zombies": (make_knights_archers_zombies, {}),
    "smax": (make_smax, {}),
    "go1": (make_go1, {"critic_only_keys": ["privileged_state"]}),
}


def main(task_name: str, minutes: str, output_directory: str | None = None) -> None:
    env, settings = TASKS[task_name]
    start_time = time.perf_counter()
    family = manyways.train(env, steps=MAX_STEPS, minutes=float(minutes), out=output_directory, settings=settings)
    summary = {key: family.summary.get(key) for key in ("steps", "seconds", "learned", "random_return")}
    print(f"{task_name}: {time.perf_counter() - start_time:.0f} s in all; {summary}")
    for name, member in family.members.items():
        print(f"{name}: return {member.mean_return:.3f} +- {member.margin:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
