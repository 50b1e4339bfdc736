"""The `self_play` table of a config."""

from pydantic import Field

from manyways.core.config_base import Settings


class SelfPlaySettings(Settings):
    pool: int = Field(0, ge=0, le=256)  # the number of past snapshots to keep; 0 is no pool, as in stored configs
    fraction: float = Field(0.25, gt=0, le=0.9)  # of the games, which are against frozen opponents
