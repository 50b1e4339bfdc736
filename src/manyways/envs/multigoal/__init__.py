"""Forty agents and four goals that feed ten each, so every agent is fed only if the population is diverse."""

from typing import Any

from manyways.envs.multigoal.env import MultiGoal

ENV = MultiGoal
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "multigoal": ("40 agents share four goals of 10 meals each", {}),
}
