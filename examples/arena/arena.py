"""A duel among pillars, as a PettingZoo environment, and a scripted opponent.

In each step an agent moves and may fire. A shot needs a line of sight. Its hit probability is higher at short
distances, and when neither agent is moving.
"""

import functools
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

MAP = """
.........
.........
..#...#..
.........
....#....
.........
..#...#..
.........
.........
""".split()  # noqa: SIM905 - a multi-line string shows the layout
SIZE = len(MAP)
MOVES = [(0, 0), (0, -1), (0, 1), (-1, 0), (1, 0)]
EPISODE_STEPS = 80
MOVING_SHOOTER_ACCURACY = 0.8
MOVING_TARGET_ACCURACY = 0.5
HIT_PENALTY = 0.25
TILE_PIXELS = 40
Cell = tuple[int, int]


def is_free(x: int, y: int) -> bool:
    return 0 <= x < SIZE and 0 <= y < SIZE and MAP[y][x] == "."


@functools.cache
def has_line_of_sight(start: Cell, end: Cell) -> bool:
    return all(is_free(*point) for point in np.linspace(start, end, 4 * SIZE).round().astype(int).tolist())


@functools.cache
def make_action_mask(cell: Cell, loaded: bool) -> np.ndarray:
    """Return one flag for each option, in the order of the action's keys: fire, then move."""
    return np.int8([True, loaded, *(is_free(cell[0] + dx, cell[1] + dy) for dx, dy in MOVES)])


class Arena(ParallelEnv):
    metadata: ClassVar = {"name": "arena", "render_modes": ["rgb_array"], "render_fps": 5}
    possible_agents: ClassVar = ["red", "blue"]

    def __init__(self, reload: int = 2, reach: float = 30.0, render_mode: str | None = None) -> None:
        self.reload = reload  # steps between shots
        self.reach = reach  # the distance at which the hit probability is 0
        self.render_mode = render_mode
        self.rng = np.random.default_rng()
        self._observation_space = spaces.Dict(
            own=spaces.Box(0, SIZE, (3,)),  # x, y, and steps until the gun is loaded
            rival=spaces.Box(-SIZE, SIZE, (3,)),  # 1 and its offset while it is in sight, else zeros
            action_mask=spaces.MultiBinary(7),
        )
        self._action_space = spaces.Dict(fire=spaces.Discrete(2), move=spaces.Discrete(len(MOVES)))

    def observation_space(self, agent: str) -> spaces.Space:
        return self._observation_space

    def action_space(self, agent: str) -> spaces.Space:
        return self._action_space

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.step_count = 0
        self.hits = {}
        self.cells = {"red": (0, int(self.rng.integers(SIZE))), "blue": (SIZE - 1, int(self.rng.integers(SIZE)))}
        self.cooldowns = dict.fromkeys(self.agents, 0)
        return self._get_observations(), {agent: {"dice": self.rng.random()} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[dict, ...]:
        (x, y), (other_x, other_y) = self.cells.values()
        distance = abs(x - other_x) + abs(y - other_y)
        is_visible = has_line_of_sight(*self.cells.values())
        rewards = dict.fromkeys(self.agents, 0.0)
        infos = {}
        self.hits = {}
        for agent, rival in (("red", "blue"), ("blue", "red")):
            self.cooldowns[agent] = max(self.cooldowns[agent] - 1, 0)
            if actions[agent]["fire"]:
                self.cooldowns[agent] = self.reload
                accuracy = MOVING_SHOOTER_ACCURACY if actions[agent]["move"] else 1
                accuracy *= MOVING_TARGET_ACCURACY if actions[rival]["move"] else 1
                self.hits[agent] = is_visible and self.rng.random() < accuracy * (1 - distance / self.reach)
                rewards[agent] += self.hits[agent]
                rewards[rival] -= HIT_PENALTY * self.hits[agent]
            x, y = self.cells[agent]
            dx, dy = MOVES[actions[agent]["move"]]
            self.cells[agent] = (x + dx, y + dy) if is_free(x + dx, y + dy) else (x, y)
            features = {"distance": distance, "hidden": not is_visible, "moving": bool(dx or dy), "east": x, "south": y}
            infos[agent] = features | {"dice": self.rng.random()}
        self.step_count += 1
        terminations = dict.fromkeys(self.agents, False)
        truncations = dict.fromkeys(self.agents, self.step_count == EPISODE_STEPS)
        self.agents = [agent for agent in self.agents if not truncations[agent]]
        return self._get_observations(), rewards, terminations, truncations, infos

    def render(self) -> np.ndarray:
        frame = np.uint8([[(236, 232, 220) if symbol == "." else (70, 74, 82) for symbol in row] for row in MAP])
        frame = frame.repeat(TILE_PIXELS, 0).repeat(TILE_PIXELS, 1)
        centers = {agent: TILE_PIXELS * np.array(cell) + TILE_PIXELS // 2 for agent, cell in self.cells.items()}
        for agent, color in (("blue", (60, 110, 220)), ("red", (220, 60, 50))):
            line = np.linspace(*centers.values(), 300).astype(int) if self.hits.get(agent) else []
            for (x, y), half_side in [*((point, 2) for point in line), (centers[agent], 15 if agent == "blue" else 12)]:
                frame[y - half_side : y + half_side, x - half_side : x + half_side] = color
        return frame

    def _get_observations(self) -> dict[str, dict]:
        is_visible = has_line_of_sight(*self.cells.values())
        observations = {}
        for agent, rival in (("red", "blue"), ("blue", "red")):
            x, y = self.cells[agent]
            other_x, other_y = self.cells[rival]
            observations[agent] = {
                "own": np.float32([x, y, self.cooldowns[agent]]),
                "rival": np.float32([is_visible, is_visible * (other_x - x), is_visible * (other_y - y)]),
                "action_mask": make_action_mask((x, y), self.cooldowns[agent] == 0),
            }
        return observations


def bot(obs: dict, info: dict) -> dict:
    """Move randomly, and fire at a visible rival. `info["dice"]` is uniform noise from the seeded environment."""
    moves = [move for move, legal in enumerate(obs["action_mask"][2:].tolist()) if legal]
    return {"fire": int(obs["rival"][0] and obs["action_mask"][1]), "move": moves[int(info["dice"] * len(moves))]}
