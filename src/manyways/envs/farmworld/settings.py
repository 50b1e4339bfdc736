"""Farmworld's environment arguments. The defaults are the paper's training environment."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from manyways.core.config_base import Settings
from manyways.core.errors import InputError
from manyways.envs.farmworld.maps import FENCE, MAX_MAP_SIDE, UNIT_SYMBOLS, parse_map

MAX_AGENTS = 4096
MAX_RESOURCES = 16_384
_MAX_VALUE = 1_000_000

Action = Literal["up", "down", "left", "right", "mine", "attack", "wait"]
Health = Annotated[int, Field(ge=1, le=_MAX_VALUE)]
Amount = Annotated[int, Field(ge=0, le=_MAX_VALUE)]
Food = Annotated[int, Field(ge=-_MAX_VALUE, le=_MAX_VALUE)]
MapSide = Annotated[int, Field(ge=1, le=MAX_MAP_SIDE)]


class AgentSettings(Settings):
    count: int = Field(default=10, ge=1, le=MAX_AGENTS)
    health: Health = 20
    food: Food = 0  # gained by the agent that kills one
    damage: Amount = 0  # dealt to another agent by one attack
    hunger: Amount = 1  # health lost per step


class ChickenSettings(Settings):
    count: int = Field(default=10, ge=0, le=MAX_RESOURCES)
    health: Health = 2
    food: Food = 6
    cooldown: Amount = 1
    move_probability: float = Field(default=0.0, ge=0, le=1)


class TowerSettings(Settings):
    count: int = Field(default=10, ge=0, le=MAX_RESOURCES)
    health: Health = 1  # of the tower, and again of its haystack
    food: Food = 6
    cooldown: Amount = 1


class FarmSettings(Settings):
    rows: MapSide = 10
    columns: MapSide = 10
    map: str = ""
    agents: AgentSettings = Field(default_factory=AgentSettings)
    chickens: ChickenSettings = Field(default_factory=ChickenSettings)
    towers: TowerSettings = Field(default_factory=TowerSettings)
    niche: bool = False
    share_food: bool = False
    actions: tuple[Action, ...] = ("up", "down", "left", "right", "mine", "attack")
    observation: Literal["square", "diamond", "rgb"] = "square"
    radius: int = Field(default=2, ge=1, le=16)
    reward: float = 0.1
    max_steps: int = Field(default=200, ge=1, le=1000 * _MAX_VALUE)

    @model_validator(mode="before")
    @classmethod
    def _apply_map_defaults(cls, values: Any) -> Any:
        """If `map` is set, default `rows`, `columns` and the unit counts to those of the map."""
        if not (isinstance(values, Mapping) and isinstance(values.get("map"), str) and values["map"]):
            return values
        rows = parse_map(values["map"])
        text = "\n".join(rows)
        values = {"rows": len(rows), "columns": len(rows[0]), **values, "map": text}
        for name, symbol in UNIT_SYMBOLS.items():
            if isinstance(table := values.get(name, {}), Mapping):
                values[name] = {"count": text.count(symbol), **table}
                if name == "agents" and "count" not in table and symbol not in text:
                    raise InputError("The map has no agent. Add an A to `map`, or set agents.count.")
        return values

    @field_validator("actions")
    @classmethod
    def _check_actions(cls, actions: tuple[Action, ...]) -> tuple[Action, ...]:
        if not actions or len(set(actions)) < len(actions):
            raise ValueError("list at least one action, and each only once")
        return actions

    @model_validator(mode="after")
    def _check_unit_counts(self) -> Self:
        counts = {name: getattr(self, name).count for name in UNIT_SYMBOLS}
        if self.map:
            rows = self.map.splitlines()
            sizes = [("rows", self.rows, len(rows)), ("columns", self.columns, len(rows[0]))]
            sizes += [(f"{name}.count", count, self.map.count(UNIT_SYMBOLS[name])) for name, count in counts.items()]
            conflicts = [
                (key, configured, in_map) for key, configured, in_map in sizes if in_map and in_map != configured
            ]
            if conflicts:
                actual = ", ".join(f"{key} = {configured}" for key, configured, _ in conflicts)
                expected = ", ".join(f"{key} = {in_map}" for key, _, in_map in conflicts)
                raise InputError(f"The map disagrees with {actual}. Set {expected}, or edit the map.")
        open_cell_count = self.rows * self.columns - self.map.count(FENCE)
        if sum(counts.values()) > open_cell_count:
            units = ", ".join(f"{count} {name}" for name, count in counts.items())
            raise InputError(
                f"{sum(counts.values())} units ({units}) do not fit on the {open_cell_count} open cells of a "
                f"{self.rows} x {self.columns} map. Lower a count or enlarge the map."
            )
        return self
