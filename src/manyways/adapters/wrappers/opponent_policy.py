"""Selects the actions of the agents that a PettingZoo wrapper controls, from a family, a function or at random."""

import inspect
from collections.abc import Callable, Container, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from gymnasium import spaces

from manyways.adapters.action_masks import find_mask, sample_legal_action
from manyways.adapters.wrapper_layers import defines_attribute, list_wrapper_layers
from manyways.core.action_layout import ActionLayout
from manyways.core.errors import InputError
from manyways.core.opponents import OpponentSampler

if TYPE_CHECKING:  # worker processes import this module, and must not load JAX
    from manyways.policy.family import Family
    from manyways.policy.inference import Agent

Opponents: TypeAlias = "Family | OpponentSampler[Family] | Callable[..., Any] | str | None"


class OpponentPolicy:
    """`others` is "random", a family, a sampler, or a function of the observation that may take `agent` and `info`.

    A family samples a latent for each agent episode, from `members` if any are given and otherwise from its space.
    """

    def __init__(self, env: Any, others: Opponents, members: tuple[Any, ...] = ()) -> None:
        self.env = env
        self.others = others
        self.context: Mapping[str, float] = {}  # of the current episode, as far as the run sets it
        if isinstance(others, OpponentSampler):
            others.check_agents(env.possible_agents)
        self._family = None if isinstance(others, str | OpponentSampler) or callable(others) else others
        self._member_latents = [self._family.latent(member) for member in members] if self._family else []
        self._bot_parameters = set(inspect.signature(others).parameters) if callable(others) else set()
        self._rng = np.random.default_rng()
        self._episode_seed = 0
        self._players: dict[Any, tuple[Family, Agent] | None] = {}  # None takes random actions
        self._action_layouts: dict[Any, ActionLayout] = {}

    def begin_episode(self, seed: int | None) -> None:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._players = {}
        if isinstance(self.others, OpponentSampler):
            self._episode_seed = int(self._rng.integers(2**32))

    def remove_ended_agents(self, live_agents: Container[Any]) -> None:
        """An agent that returns later then begins a new agent episode, with a new latent and no memory."""
        self._players = {agent: player for agent, player in self._players.items() if agent in live_agents}

    def select_action(self, agent: Any, obs: Any, info: Mapping[str, Any]) -> Any:
        if callable(self.others):
            optional = {"agent": agent, "info": info}
            return self.others(obs, **{name: value for name, value in optional.items() if name in self._bot_parameters})
        mask = find_mask(obs, info)
        if agent not in self._players:
            self._players[agent] = self._sample_player(agent)
        if (player := self._players[agent]) is not None:
            family, handle = player
            context = {name: self._get_context_value(name, info) for name in family.policy.spec.context_names}
            return handle.act(obs, context=context, mask=mask)
        if mask is None:
            space = self.env.action_space(agent)
            space.seed(int(self._rng.integers(2**32)))
            return space.sample()
        layout = self._get_action_layout(agent)
        return sample_legal_action(layout, layout.flatten_mask(mask) if layout.choices else None, (), self._rng)

    def check_legal_move(self, agent: Any, action: Any, obs: Any, info: Mapping[str, Any]) -> None:
        """Raise InputError if a function chose an illegal discrete `action`, which a game may count as a loss."""
        space = self.env.action_space(agent)
        if not callable(self.others) or not isinstance(space, spaces.Discrete):
            return
        is_legal = self._get_action_layout(agent).flatten_mask(find_mask(obs, info))
        legal_moves = (space.start + np.flatnonzero(is_legal)).tolist()
        if np.ndim(action) or action not in legal_moves:
            raise InputError(
                f"The function given as others chose the illegal move {action} for {agent!r}. The legal moves were "
                f"{legal_moves!s:.300}, as in its action_mask."
            )

    def _sample_player(self, agent: Any) -> "tuple[Family, Agent] | None":
        if isinstance(self.others, OpponentSampler):
            choice = self.others.sample_opponent(agent, self._episode_seed)
            return None if choice is None else (choice[0], choice[0].agent(choice[1], self._rng))
        if self._family is None:
            return None
        latents = self._member_latents or self._family.latents.sample(1, self._rng)
        return self._family, self._family.agent(latents[self._rng.integers(len(latents))], self._rng)

    def _get_action_layout(self, agent: Any) -> ActionLayout:
        if agent not in self._action_layouts:
            self._action_layouts[agent] = ActionLayout.from_space(self.env.action_space(agent), "action")
        return self._action_layouts[agent]

    def _get_context_value(self, name: str, info: Mapping[str, Any]) -> float:
        """Return the value that the run has set, else the one in `info`, else the environment's attribute."""
        context = {**info.get("context", {}), **self.context}
        if name in context:
            return context[name]
        for layer in list_wrapper_layers(self.env):
            if defines_attribute(layer, name):
                return getattr(layer, name)
        raise InputError(
            f"The family given as others observes the context {name!r}, which the environment has neither as an "
            f"attribute nor in info['context']. Set it with --context {name}=VALUE."
        )
