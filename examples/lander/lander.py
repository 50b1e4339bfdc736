"""Gymnasium's LunarLander, with two features in `info`. It needs Box2D: pip install box2d pygame-ce"""

from typing import Any

import gymnasium

MIN_HOVER_HEIGHT = 0.1
MAX_HOVER_SPEED = 0.15
SECONDS_PER_STEP = 1 / 50


class Lander(gymnasium.Wrapper):
    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(gymnasium.make("LunarLander-v3", render_mode=render_mode, disable_env_checker=True))

    def step(self, action: int) -> tuple[Any, Any, bool, bool, dict[str, float]]:
        obs, reward, terminated, truncated, _ = self.env.step(action)
        x, height, _, vertical_speed = obs[:4].tolist()
        is_hovering = height > MIN_HOVER_HEIGHT and abs(vertical_speed) < MAX_HOVER_SPEED
        info = {
            "hover_seconds": SECONDS_PER_STEP * is_hovering,
            "side": x,  # -1 is the left edge of the screen, and the pad is at 0
        }
        return obs, reward, terminated, truncated, info
