"""The paper's environments, and two that its supplement suggests. Each lists its overrides of the defaults."""

from typing import Any

_FAR_CORNER = """
    ..................
    ....A.............
    ..A...............
    ..................
    ...A..............
    ..................
    .A................
    ..................
    ..................
    ..................
    ..................
    ...............CCC
    ...............CCC
    ...............CCC
    ............TTT...
    ............TTT...
    ............TTT...
"""

_WALL_BARRIER = """
    .........
    .........
    .........
    .........
    .........
    ....#....
    ....#....
    ....#....
    ....#....
    ....#....
    ....#.CCC
    ....#.CCC
    .AAA#.CCC
    ....#.CCC
"""

PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "farmworld": ("Ten agents forage for chickens and towers on a random 10 x 10 map.", {}),
    "farmworld/niche": (
        "An agent's first attack commits it to chickens or to towers for the episode.",
        {
            "niche": True,
            "agents": {"count": 8, "health": 15},
            "chickens": {"count": 8, "food": 4, "cooldown": 10},
            "towers": {"count": 8, "food": 4, "cooldown": 10},
        },
    ),
    "farmworld/far-corner": (
        "All the food is in the opposite corner of a large map.",
        {
            "map": _FAR_CORNER,
            "agents": {"health": 60, "damage": 10},
            "chickens": {"cooldown": 200},
            "towers": {"cooldown": 200},
            "max_steps": 100,
        },
    ),
    "farmworld/wall-barrier": (
        "The chickens are behind a long fence.",
        {
            "map": _WALL_BARRIER,
            "agents": {"health": 40, "damage": 10},
            "chickens": {"cooldown": 200},
            "max_steps": 100,
        },
    ),
    "farmworld/speed": (
        "One agent must harvest low-value towers continuously.",
        {
            "rows": 2,
            "columns": 2,
            "agents": {"count": 1, "health": 15},
            "chickens": {"count": 0},
            "towers": {"count": 2, "food": 3, "cooldown": 0},
        },
    ),
    "farmworld/patience": (
        "One agent must save high-value, slowly respawning towers until its health is low.",
        {
            "rows": 2,
            "columns": 2,
            "agents": {"count": 1},
            "chickens": {"count": 0},
            "towers": {"count": 2, "food": 20, "cooldown": 30},
        },
    ),
    "farmworld/poison-chickens": (
        "Towers feed one agent, and chickens poison it.",
        {
            "rows": 5,
            "columns": 5,
            "agents": {"count": 1, "health": 25},
            "chickens": {"count": 2, "food": -15, "cooldown": 2},
            "towers": {"count": 2, "food": 10, "cooldown": 2},
            "max_steps": 100,
        },
    ),
    "farmworld/cooperative": (
        "A resource costs a lone agent more health than it gives, but feeds every agent that hits it in its last step.",
        {
            "rows": 6,
            "columns": 6,
            "share_food": True,
            "agents": {"count": 8, "health": 40},
            "chickens": {"count": 4, "health": 6, "food": 5},
            "towers": {"count": 4, "health": 3, "food": 5},
        },
    ),
    "farmworld/competitive": (
        "Chickens and towers give little health, and killing another agent restores all of it.",
        {
            "rows": 8,
            "columns": 8,
            "agents": {"health": 30, "damage": 10, "food": 30},
            "chickens": {"count": 4, "food": 2, "move_probability": 0.25},
            "towers": {"count": 4, "food": 2},
        },
    ),
}
