"""Farmworld: a foraging grid world for many agents."""

from manyways.envs.farmworld.env import Farmworld
from manyways.envs.farmworld.presets import PRESETS

ENV = Farmworld

__all__ = ["ENV", "PRESETS", "Farmworld"]
