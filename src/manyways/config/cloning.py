"""The settings of the stage that imitates a teacher."""

from pydantic import Field

from manyways.core.config_base import Count, Settings


class CloningSettings(Settings):
    steps: Count = Field(0, ge=0, le=10**7)  # agent steps that a callable teacher labels; 0: automatic
    critic_steps: Count = Field(0, ge=0, le=10**9)  # agent steps in which only the critics train; 0: automatic
    updates: Count = Field(4000, ge=1, le=10**8)  # gradient steps of the actor
    smoothing: float = Field(0.05, ge=0, lt=1)  # probability that is spread over the legal discrete options
    std: float = Field(0.2, ge=0.01, le=2)  # of continuous actions, in half-ranges
