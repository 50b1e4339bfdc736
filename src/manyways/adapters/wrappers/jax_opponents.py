"""A JAX environment in which a fixed policy controls some agents, inside the compiled rollout."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, UInt8

from manyways.adapters.wrappers.agent_selection import select_agents
from manyways.core.action_layout import ActionLayout
from manyways.core.env import Context, Env, Outcome, Spec, View
from manyways.core.errors import InputError
from manyways.core.observation_layout import ObsLayout
from manyways.core.task import get_flat_view
from manyways.core.transition import BehaviorPolicy, PolicyInputs, PolicyState
from manyways.numerics.stored_keys import stored_keys
from manyways.numerics.tree_selection import select_where
from manyways.policy.family import Family
from manyways.policy.policy import PolicySpec
from manyways.policy.random_policy import RandomPolicy
from manyways.policy.state import reset_policy_state

# `Env.step` receives uniform noise and no key, so an opponent's next latent is an index into a fixed sample.
_LATENT_POOL_SIZE = 4096


@stored_keys("env_state", "latent", "policy_state")
class OpponentsState(NamedTuple):
    env_state: PyTree[Array]
    latent: Float[Array, "opponents latent"]
    policy_state: PolicyState


class JaxOpponentsWrapper(Env):
    """Exposes the agents ("agent_0", ...) that match the pattern `agents`. `opponents` controls the remaining ones.

    Args:
        opponents: "random", or a family, which samples a latent for each agent episode. It may be None or "" if
            `agents` matches every agent.
        declare_features: whether to pass on the features of `env`. Without them, a task's default features are the
            entries of the observation.
    """

    def __init__(self, env: Env, agents: str, opponents: Family | str | None, declare_features: bool = True) -> None:
        self.env = env
        names = [f"agent_{index}" for index in range(env.spec.agents)]
        is_selected = np.isin(names, select_agents(names, agents, has_opponents=bool(opponents)))
        self._selected_indices = np.flatnonzero(is_selected)
        self._opponent_indices = np.flatnonzero(~is_selected)
        self._agent_order = np.argsort(np.concatenate([self._selected_indices, self._opponent_indices]))
        self._obs = ObsLayout.from_space(env.spec.observation_space, "observation")
        self._actions = ActionLayout.from_space(env.spec.action_space, "action")

        self._policy: BehaviorPolicy = RandomPolicy(self._actions)
        self._context_names: tuple[str, ...] = ()
        self._latent_pool = np.zeros((1, 0), np.float32)
        if isinstance(opponents, Family) and len(self._opponent_indices):
            self._check_compatibility(opponents.policy.spec)
            self._policy = opponents.behavior_policy
            self._context_names = opponents.policy.spec.context_names
            self._latent_pool = opponents.sample(_LATENT_POOL_SIZE, seed=0)

        # Each opponent consumes the noise of one action, and one number that selects its next latent.
        self._opponent_noise_shape = (len(self._opponent_indices), self._policy.noise_size + 1)
        self._moves_per_step = 1 + len(self._opponent_indices) if env.spec.turn_based else 1
        self._spec = replace(
            env.spec,
            agents=len(self._selected_indices),
            features=env.spec.features if declare_features else (),
            noise=self._moves_per_step * env.spec.noise + int(np.prod(self._opponent_noise_shape)),
        )

    @property
    def spec(self) -> Spec:
        return self._spec

    def reset(self, key: PRNGKeyArray, context: Context) -> OpponentsState:
        env_key, latent_key = jax.random.split(key)
        opponent_shape = self._opponent_indices.shape
        latent = self._select_latents(jax.random.uniform(latent_key, opponent_shape))
        policy_state = jax.tree.map(jnp.asarray, self._policy.init_state(opponent_shape))
        return OpponentsState(self.env.reset(env_key, context), latent, policy_state)

    def view(self, state: OpponentsState) -> View:
        return _take_agents(self.env.view(state.env_state), self._selected_indices)

    def step(
        self, state: OpponentsState, action: PyTree[Array], noise: Float[Array, " noise"], context: Context
    ) -> tuple[OpponentsState, Outcome]:
        env_noise, opponent_noise = jnp.split(noise, [self._moves_per_step * self.env.spec.noise])
        opponent_noise = opponent_noise.reshape(self._opponent_noise_shape)
        if self.spec.turn_based:
            env_noise = env_noise.reshape(self._moves_per_step, self.env.spec.noise)
            return self._play_turns(state, action, env_noise, opponent_noise, context)
        if len(self._opponent_indices):
            action, state = self._add_opponent_actions(state, action, opponent_noise[:, :-1], context)
        return self._step_env(state, action, env_noise, opponent_noise[:, -1], context)

    def draw(self, state: OpponentsState, context: Context) -> UInt8[np.ndarray, "height width 3"] | None:
        return self.env.draw(state.env_state, context)

    def draw_together(self, episodes: Mapping[str, OpponentsState]) -> UInt8[np.ndarray, "height width 3"] | None:
        return self.env.draw_together({label: states.env_state for label, states in episodes.items()})

    def _step_env(
        self,
        state: OpponentsState,
        all_actions: PyTree[Array],
        env_noise: Float[Array, " env_noise"],
        latent_noise: Float[Array, " opponents"],
        context: Context,
    ) -> tuple[OpponentsState, Outcome]:
        env_state, outcome = self.env.step(state.env_state, all_actions, env_noise, context)

        continues = self.env.view(state.env_state).alive & self.env.view(env_state).alive & ~outcome.terminated
        if outcome.truncated is not None:
            continues = continues & ~outcome.truncated
        opponent_continues = jnp.asarray(continues)[self._opponent_indices]
        latent = jnp.where(opponent_continues[:, None], state.latent, self._select_latents(latent_noise))
        policy_state = reset_policy_state(state.policy_state, opponent_continues)

        outcome = outcome._replace(features=outcome.features[:, : len(self.spec.features)])
        return OpponentsState(env_state, latent, policy_state), _take_agents(outcome, self._selected_indices)

    def _play_turns(
        self,
        state: OpponentsState,
        action: PyTree[Array],
        env_noise: Float[Array, "moves env_noise"],
        opponent_noise: Float[Array, "opponents noise"],
        context: Context,
    ) -> tuple[OpponentsState, Outcome]:
        """Play the move of a selected agent if it has the turn, then up to as many moves as there are opponents.

        If an opponent still has the turn after that, no exposed agent acts, and the next step continues.
        """
        is_live = jnp.asarray(self.view(state).alive)
        no_flags = jnp.zeros_like(is_live)
        features = jnp.zeros((self.spec.agents, len(self.spec.features)))
        total = Outcome(jnp.zeros(self.spec.agents), no_flags, features, no_flags)
        for move_index in range(self._moves_per_step):
            is_opponents_turn = jnp.asarray(self.env.view(state.env_state).acting)[self._opponent_indices].any()
            if move_index == 0:
                is_played = ~is_opponents_turn
                no_action = self._actions.decode(jnp.zeros((len(self._opponent_indices), self._actions.size)))
                all_actions, next_state = self._merge_actions(action, no_action), state
            else:
                is_played = is_opponents_turn & is_live.any()
                # Only one opponent acts, so each move uses one row of the noise.
                action_noise = jnp.tile(opponent_noise[move_index - 1, :-1], (len(opponent_noise), 1))
                all_actions, next_state = self._add_opponent_actions(state, action, action_noise, context)
            next_state, outcome = self._step_env(
                next_state, all_actions, env_noise[move_index], opponent_noise[:, -1], context
            )
            state = select_where(is_played, next_state, state)
            is_affected = is_live & is_played
            truncated = no_flags if outcome.truncated is None else outcome.truncated
            updated = Outcome(total.reward + outcome.reward, outcome.terminated, outcome.features, truncated)
            total = select_where(is_affected, updated, total)
            is_live = is_live & self.view(state).alive & ~total.terminated & ~jnp.asarray(total.truncated)
        return state, total

    def _merge_actions(self, selected_action: PyTree[Array], opponent_action: PyTree[Array]) -> PyTree[Array]:
        return jax.tree.map(lambda *parts: jnp.concatenate(parts)[self._agent_order], selected_action, opponent_action)

    def _add_opponent_actions(
        self, state: OpponentsState, action: PyTree[Array], noise: Float[Array, "opponents noise"], context: Context
    ) -> tuple[PyTree[Array], OpponentsState]:
        """Return the actions of all agents in the order of `env`, and `state` with the next policy state."""
        view = _take_agents(get_flat_view(self.env, self._obs, state.env_state), self._opponent_indices)
        visible_context = jnp.array([context[name] for name in self._context_names], jnp.float32)
        inputs = PolicyInputs(view.obs, state.latent, jnp.tile(visible_context, (len(noise), 1)), view.mask)
        raw_action, _, policy_state = self._policy.act(inputs, state.policy_state, noise)
        if view.acting is not None:
            policy_state = select_where(view.acting, policy_state, state.policy_state)
        return self._merge_actions(action, self._actions.decode(raw_action)), state._replace(policy_state=policy_state)

    def _select_latents(self, uniform: Float[Array, " opponents"]) -> Float[Array, "opponents latent"]:
        return jnp.asarray(self._latent_pool)[(uniform * len(self._latent_pool)).astype(jnp.int32)]

    def _check_compatibility(self, spec: PolicySpec) -> None:
        if difference := spec.describe_incompatibility(self._obs, self._actions):
            raise InputError(f"The family given as others does not fit the environment: {difference}.")
        if missing := [name for name in spec.context_names if name not in self.env.spec.contexts]:
            raise InputError(
                f"The family given as others needs the context {missing[0]!r}, "
                f"but the environment declares {list(self.env.spec.contexts)}."
            )


def _take_agents(tree: PyTree[Array], agent_indices: np.ndarray) -> PyTree[Array]:
    return jax.tree.map(lambda field: field[agent_indices], tree)
