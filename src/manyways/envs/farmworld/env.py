"""Farmworld as an `Env`."""

import functools

import numpy as np
from gymnasium.spaces import Discrete
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8

from manyways.core.env import Context, Env, Outcome, Spec, View
from manyways.envs.farmworld import observation, placement, rendering, rules
from manyways.envs.farmworld.settings import FarmSettings
from manyways.envs.farmworld.state import FarmLayout, State


class Farmworld(FarmSettings, Env):
    """Agents stay alive by eating chickens, towers or each other (Derek and Isola, NeurIPS 2021)."""

    @functools.cached_property
    def layout(self) -> FarmLayout:
        return FarmLayout(self)

    @functools.cached_property
    def spec(self) -> Spec:
        return Spec(
            observation_space=observation.make_observation_space(self),
            action_space=Discrete(len(self.actions)),
            agents=self.agents.count,
            max_steps=self.max_steps,
            features=rules.FEATURES,
            rewards="individual",
            noise=rules.get_noise_size(self.layout),
            fps=8.0,
        )

    def reset(self, key: PRNGKeyArray, context: Context) -> State:
        return placement.sample_initial_state(self.layout, key)

    def view(self, state: State) -> View:
        return View(observation.compute_observations(self.layout, state), state.health[: self.agents.count] > 0)

    def step(
        self, state: State, action: Int[Array, " agents"], noise: Float[Array, " noise"], context: Context
    ) -> tuple[State, Outcome]:
        return rules.step(self.layout, state, action, noise)

    def draw(self, state: State, context: Context) -> UInt8[np.ndarray, "height width 3"]:
        return rendering.render_frame(self.layout, state)
