"""Selects the agents that a family controls, by name."""

import fnmatch
from collections.abc import Hashable, Sequence
from typing import TypeVar

from manyways.core.errors import InputError

AgentId = TypeVar("AgentId", bound=Hashable)


def select_agents(agent_ids: Sequence[AgentId], agents: str, has_opponents: bool) -> list[AgentId]:
    """Return the `agent_ids` that equal or match any of the comma-separated glob patterns in `agents`."""
    patterns = [pattern.strip() for pattern in agents.split(",")]
    selected = [
        agent
        for agent in agent_ids
        if str(agent) in patterns or any(fnmatch.fnmatchcase(str(agent), pattern) for pattern in patterns)
    ]
    if not selected:
        raise InputError(f"No agent matches {agents!r}. The agents are: {', '.join(map(str, agent_ids))}.")
    if not has_opponents and len(selected) < len(agent_ids):
        raise InputError(
            f"agents={agents!r} selects {len(selected)} of {len(agent_ids)} agents, so the rest need a policy. "
            "Pass --others RUN, file.py:bot or random."
        )
    return selected
