"""Walker2d-v5, with each foot's ground contact in `info`. benchmarks/styles.py trains on it."""

from typing import Any

import gymnasium

FOOT_GEOMS = {"left": "foot_left_geom", "right": "foot_geom"}


class Walker(gymnasium.Wrapper):
    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(gymnasium.make("Walker2d-v5", render_mode=render_mode, disable_env_checker=True))
        self.simulator: Any = self.env.unwrapped
        self.foot_ids = {side: self.simulator.model.geom(name).id for side, name in FOOT_GEOMS.items()}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, float]]:
        obs, reward, terminated, truncated, _ = self.env.step(action)
        touching = self.simulator.data.contact.geom.ravel().tolist()  # the robot collides only with the floor
        info = {side: float(geom_id in touching) for side, geom_id in self.foot_ids.items()}
        return obs, reward, terminated, truncated, info
