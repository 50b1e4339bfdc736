"""The environment arguments of `racing`. Costs are in meters of progress."""

from typing import Any

from pydantic import Field, field_validator

from manyways.core.config_base import Settings


class RacingSettings(Settings):
    track: tuple[int | str, ...] = (0,)  # generated tracks' numbers and CSV paths; each episode samples one
    track_scale: float = Field(1.0, gt=0)  # multiplies the numbers in CSV files
    seconds: float = Field(75.0, ge=0.1)
    random_start: bool = True
    runoff: float = Field(5.0, ge=0, le=50)
    off_track_cost: float = Field(1.0, ge=0)  # per meter driven off the track
    crash_cost: float = Field(20.0, ge=0)
    rivals: int = Field(0, ge=0, le=32)
    rival_pace: float = Field(0.75, gt=0, le=1)
    rival_spacing: float = Field(40.0, ge=10)
    contact_cost: float = Field(5.0, ge=0)  # per second of contact

    @field_validator("track", mode="before")
    @classmethod
    def _parse_tracks(cls, value: Any) -> tuple[int | str, ...]:
        tracks = tuple(value) if isinstance(value, list | tuple) else (value,)
        tracks = tuple(str(track) if hasattr(track, "__fspath__") else track for track in tracks)
        is_valid = [isinstance(track, str) or (type(track) is int and track >= 0) for track in tracks]
        if not tracks or not all(is_valid):
            raise ValueError("expected a generated track's number (0, 1, ...), a CSV file, or a list of these")
        return tracks
