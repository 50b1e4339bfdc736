"""CartPole with Gymnasium's dynamics, and two variants that reward moving left or right."""

from typing import Any

from manyways.envs.cartpole.env import CartPole

ENV = CartPole
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "cartpole": ("Balance a pole for 200 steps", {}),
    "cartpole/left": ("CartPole with reward -x: an adaptation target", {"pays": "left"}),
    "cartpole/right": ("CartPole with reward +x: an adaptation target", {"pays": "right"}),
}
