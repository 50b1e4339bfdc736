"""Training steps per second on one process and on the default number, for environments of several costs.

python benchmarks/workers.py
"""

import time

import gymnasium

import manyways


class BusyWaitWrapper(gymnasium.Wrapper):
    def step(self, action: int) -> tuple:
        # CPU time, not wall time, so that two processes on one core would gain nothing.
        deadline = time.thread_time() + 0.001
        while time.thread_time() < deadline:
            pass
        return self.env.step(action)


TASKS = {
    "CartPole-v1 with 1 ms of added CPU time": (lambda: BusyWaitWrapper(gymnasium.make("CartPole-v1")), 16_000),
    "LunarLander-v3": ("LunarLander-v3", 80_000),
    "CartPole-v1": ("CartPole-v1", 160_000),
}


def measure_step_rate(env: object, steps: int, workers: int) -> float:
    rows: list = []
    manyways.train(env, steps=steps, quality=0, settings={"workers": workers, "offer": 0}, progress=rows.append)
    return (rows[-1]["steps"] - rows[0]["steps"]) / (rows[-1]["seconds"] - rows[0]["seconds"])


if __name__ == "__main__":
    for name, (env, steps) in TASKS.items():
        single_rate = measure_step_rate(env, steps, workers=1)
        default_rate = measure_step_rate(env, steps, workers=0)
        speedup = default_rate / single_rate
        print(f"{name}: {single_rate:,.0f} on one process, {default_rate:,.0f} by default: {speedup:.2f}x", flush=True)
