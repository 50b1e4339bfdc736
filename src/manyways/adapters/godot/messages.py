"""The contents of the protocol's messages, to and from spaces and arrays."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

import numpy as np
from gymnasium import spaces
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, ValidationError, model_validator

from manyways.core.errors import InputError
from manyways.core.observation_validation import format_value
from manyways.core.space_serialization import MAX_FLAT_SIZE

HANDSHAKE = {"type": "handshake", "major_version": "0", "minor_version": "7"}
_IMAGE_KEY_MARKER = "2d"
_MAX_AGENTS = 1_000_000
_ACTION_DECIMALS = 6  # the game parses shorter numbers faster

_T = TypeVar("_T")
# Older plugins send one space for all agents.
_OneOrMany = Annotated[
    list[_T], BeforeValidator(lambda value: value if isinstance(value, list) else [value]), Field(min_length=1)
]


class _ObservationEntry(BaseModel):
    space: Literal["box", "discrete"]
    size: _OneOrMany[PositiveInt]
    low: float | list[float] = -math.inf
    high: float | list[float] = math.inf

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if math.prod(self.size) > MAX_FLAT_SIZE:
            raise ValueError(f"size={self.size} exceeds the limit of {MAX_FLAT_SIZE:,} elements")
        return self

    def build_space(self, key: str) -> spaces.Space:
        if self.space == "discrete":
            return spaces.Discrete(math.prod(self.size))
        if _IMAGE_KEY_MARKER in key:
            return spaces.Box(0, 255, self.size, np.uint8)
        return spaces.Box(np.full(self.size, self.low, np.float32), np.full(self.size, self.high, np.float32))


class _ActionEntry(BaseModel):
    action_type: Literal["discrete", "continuous"]
    size: int = Field(ge=1, le=MAX_FLAT_SIZE)

    def build_space(self) -> spaces.Space:
        return spaces.Discrete(self.size) if self.action_type == "discrete" else spaces.Box(-1, 1, (self.size,))


class _EnvInfo(BaseModel):
    n_agents: int = Field(ge=1, le=_MAX_AGENTS)
    observation_space: _OneOrMany[Annotated[dict[str, _ObservationEntry], Field(min_length=1)]]
    action_space: _OneOrMany[Annotated[dict[str, _ActionEntry], Field(min_length=1)]]
    agent_policy_names: list[str] = []


class GameDescription(NamedTuple):
    agent_count: int
    observation_space: spaces.Dict
    action_space: spaces.Dict
    policy_names: list[str]  # without duplicates


def parse_env_info(message: Mapping[str, Any]) -> GameDescription:
    """The spaces keep the game's key order, which is the order in which the plugin decodes a model's output."""
    try:
        env_info = _EnvInfo.model_validate(message)
    except ValidationError as error:
        details = error.errors()[0]
        path = ".".join(map(str, details["loc"]))
        raise InputError(f"The game sent {path} = {format_value(details['input'])}: {details['msg']}.") from None
    for name in ("observation_space", "action_space"):
        agent_spaces = getattr(env_info, name)
        for agent_index, space in enumerate(agent_spaces):
            if space != agent_spaces[0]:
                raise InputError(
                    f"Agents 0 and {agent_index} differ in their {name}, but one family controls all agents. Leave one "
                    "kind of agent in training mode, and give the others another control mode."
                )
    return GameDescription(
        env_info.n_agents,
        spaces.Dict([(key, entry.build_space(key)) for key, entry in env_info.observation_space[0].items()]),
        spaces.Dict([(key, entry.build_space()) for key, entry in env_info.action_space[0].items()]),
        list(dict.fromkeys(env_info.agent_policy_names)),
    )


def get_agent_values(message: Mapping[str, Any], field: str, agent_count: int) -> list[Any]:
    values = message.get(field)
    if not isinstance(values, list) or len(values) != agent_count:
        raise InputError(
            f"The game sent {field} = {format_value(values)}; expected one entry for each of its {agent_count} agents."
        )
    return values


def get_agent_dicts(message: Mapping[str, Any], field: str, agent_count: int) -> list[dict[str, Any]]:
    values = get_agent_values(message, field, agent_count)
    for agent_index, value in enumerate(values):
        if not isinstance(value, dict):
            raise InputError(f"The game sent {field}[{agent_index}] = {format_value(value)}; expected a dictionary.")
    return values


def decode_images(observations: Sequence[dict[str, Any]], space: spaces.Dict) -> None:
    """Replace each hexadecimal image in `observations` with its array."""
    for key, image_space in space.items():
        if _IMAGE_KEY_MARKER not in key or not isinstance(image_space, spaces.Box):
            continue
        for obs in observations:
            try:
                obs[key] = np.frombuffer(bytes.fromhex(obs[key]), np.uint8).reshape(image_space.shape)
            except (KeyError, TypeError, ValueError):
                raise InputError(
                    f"observation[{key!r}] is {format_value(obs.get(key))}. A key that contains {_IMAGE_KEY_MARKER!r} "
                    f"is an image, so expected {math.prod(image_space.shape)} bytes in hexadecimal."
                ) from None


def encode_actions(action: Mapping[str, np.ndarray]) -> dict[str, object]:
    """Return the message for `action`, whose arrays have the leading axes [agents, 1]."""
    columns = [
        (values.astype(np.float64).round(_ACTION_DECIMALS) if values.dtype.kind == "f" else values)[:, 0].tolist()
        for values in action.values()
    ]
    return {"type": "action", "action": [dict(zip(action, row, strict=True)) for row in zip(*columns, strict=True)]}
