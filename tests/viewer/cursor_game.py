"""A NumPy game whose features show its actions."""

import gymnasium
import numpy as np
from gymnasium import spaces

EPISODE_LENGTH = 20
FEATURE_SCALE = 10
OBSERVATION = np.ones(2, np.float32)


class Cursor(gymnasium.Env):
    """The action moves a cursor. The observation is constant, so a greedy action depends on the latent only."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Box(-np.inf, np.inf, (2,))
    wind = 0.0

    def __init__(self):
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 50}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.random(2)
        self.step_count = 0
        return OBSERVATION, {}

    def step(self, action):
        self.position = self.position + action
        self.step_count += 1
        info = {"side": FEATURE_SCALE * float(action[0]), "lift": FEATURE_SCALE * float(action[1])}
        return OBSERVATION, 1.0, self.step_count == EPISODE_LENGTH, False, info

    def render(self):
        return np.full((30, 40, 3), (200, 40, 40), np.uint8)
