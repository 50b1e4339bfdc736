"""Operations on PettingZoo's turn-based (AEC) API that the adapter and the opponents wrapper share."""

from typing import Any

from manyways.adapters.wrapper_layers import defines_attribute, list_wrapper_layers
from manyways.core.errors import InputError

_STATE_ATTRIBUTES = ("agents", "agent_selection", "rewards", "terminations", "truncations", "infos")


def is_aec_env(env: object) -> bool:
    return hasattr(env, "agent_iter")


def find_state_layer(env: Any) -> Any:
    """Return the layer from which PettingZoo's own wrappers forward the game's state.

    Reading `agents` or `rewards` through three wrappers at every move takes longer than a simple game's rules.
    """
    for layer in list_wrapper_layers(env):
        is_standard_wrapper = type(layer).__module__.startswith("pettingzoo.utils.wrappers.")
        if not is_standard_wrapper or any(defines_attribute(layer, name) for name in _STATE_ATTRIBUTES):
            break
    return layer


def list_playing_agents(env: Any) -> list[Any]:
    """Return the agents that are neither terminated nor truncated. The others stay in `env.agents` for one turn."""
    terminations = env.terminations
    truncations = env.truncations
    return [agent for agent in env.agents if not terminations[agent] and not truncations[agent]]


def get_selected_agent(env: Any) -> Any:
    agent = env.agent_selection
    if agent not in env.agents:
        raise InputError(f"`agent_selection` is {agent!r}; expected one of `agents`, {list(env.agents)}.")
    return agent


def remove_ended_agent(env: Any) -> None:
    """Take the final step of the selected agent, whose episode has ended."""
    agent = env.agent_selection
    env.step(None)
    if agent in env.agents:
        raise InputError(
            f"The turn never passes: {agent!r} is terminated or truncated, but is still in `agents` after step(None). "
            "Call self._was_dead_step(action) in `step` for such an agent."
        )
