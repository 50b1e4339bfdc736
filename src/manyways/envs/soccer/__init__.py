"""Markov Soccer: two players and a ball on a 5 x 4 pitch."""

from manyways.envs.soccer.env import PRESETS, Soccer

ENV = Soccer

__all__ = ["ENV", "PRESETS", "Soccer"]
