"""A car with saturating tires on a closed track, alone or among scripted rivals."""

from manyways.envs.racing.env import Racing
from manyways.envs.racing.reference_controller import reference_action
from manyways.envs.racing.state import State
from manyways.envs.racing.trajectory_plot import racing_lines

ENV = Racing
PRESETS: dict[str, tuple[str, dict]] = {
    "racing": ("A time trial in a car that can understeer, spin and drift", {}),
    "racing/traffic": ("The same car among slower scripted rivals, with contact", {"rivals": 8}),
}

__all__ = ["ENV", "PRESETS", "Racing", "State", "racing_lines", "reference_action"]
