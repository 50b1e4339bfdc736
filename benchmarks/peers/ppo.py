"""Time one peer's PPO on CartPole. Run by compare.py in the peers' environment; prints one JSON object."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any


def make_rejax_trainer(
    steps: int, envs: int, rollout: int, epochs: int, minibatches: int, width: int
) -> Callable[[], Any]:
    import jax
    from rejax import PPO

    algorithm = PPO.create(
        env="CartPole-v1",
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
        num_envs=envs,
        num_steps=rollout,
        num_epochs=epochs,
        num_minibatches=minibatches,
        learning_rate=3e-4,
        agent_kwargs={"hidden_layer_sizes": (width, width), "activation": "tanh"},
    ).replace(eval_callback=lambda *_: 0)
    train = jax.jit(algorithm.train)
    return lambda: jax.block_until_ready(train(jax.random.PRNGKey(0)))


def make_baselines_trainer(
    peer: str, steps: int, envs: int, rollout: int, epochs: int, minibatches: int, width: int
) -> Callable[[], Any]:
    from stable_baselines3.common.env_util import make_vec_env

    if peer == "sbx":
        from sbx import PPO
    else:
        from stable_baselines3 import PPO
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", envs, seed=0),
        n_steps=rollout,
        batch_size=envs * rollout // minibatches,
        n_epochs=epochs,
        policy_kwargs={"net_arch": [width, width]},
        seed=0,
    )
    return lambda: model.learn(steps)


def main() -> None:
    peer = sys.argv[1]
    hyperparameters = json.loads(sys.argv[2])
    train = (
        make_rejax_trainer(**hyperparameters) if peer == "rejax" else make_baselines_trainer(peer, **hyperparameters)
    )
    seconds = []
    for _ in ("with compiling", "warm"):
        start_time = time.perf_counter()
        train()
        seconds.append(time.perf_counter() - start_time)
    print(json.dumps({"warm": hyperparameters["steps"] / seconds[1], "compile": max(seconds[0] - seconds[1], 0)}))


if __name__ == "__main__":
    main()
