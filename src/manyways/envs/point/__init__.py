"""A point mass that crosses a field by one of five routes: four equally good, one through mud."""

from manyways.envs.point.env import Point
from manyways.envs.point.field import GOOD_ROUTES, ROUTES, route

ENV = Point
PRESETS: dict[str, tuple[str, dict]] = {
    "point": ("A point mass reaches a goal in the wind, by four equal routes or a poor one", {}),
}

__all__ = ["ENV", "GOOD_ROUTES", "PRESETS", "ROUTES", "Point", "route"]
