"""The collector for Python environments: a Python loop with one jitted policy call in each step."""

import warnings
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, Num, UInt8, UInt32

from manyways.core.env import HostVectorEnv, Outcome, View
from manyways.core.latents import LatentSpace, PositiveShares
from manyways.core.task import Task
from manyways.core.transition import BehaviorPolicy, PolicyAssignment, PolicyInputs, PolicyState, Transition
from manyways.numerics.array_types import AnyArray
from manyways.numerics.devices import move_to_cpu
from manyways.numerics.tree_selection import select_where
from manyways.rollout import turns
from manyways.rollout.randomness import RolloutRandomness, Seed, sample_rollout_randomness
from manyways.rollout.state import AgentSlots, RolloutState, get_critic_contexts, get_visible_contexts, init_agent_slots
from manyways.rollout.step import (
    PolicyOutputs,
    assemble_rollout,
    get_reset_indices,
    make_non_finite_error,
    record_transition,
    select_actions,
)

_PackedOutputs = tuple[Float[Array, "envs agents 1+action"], PolicyState]


class HostCollector:
    resumable = False  # the state of a Python environment cannot be saved

    def __init__(
        self,
        task: Task,
        env: HostVectorEnv,
        num_steps: int,
        latents: LatentSpace | None,
        sampled_num_envs: int | None = None,
    ) -> None:
        """Random numbers are sampled for `sampled_num_envs` environments, and the first `env.num_envs` are used."""
        self.task = task
        self.env = env
        self.num_envs = env.num_envs
        self.num_steps = num_steps
        self.latents = latents
        self._sampled_num_envs = sampled_num_envs or env.num_envs
        self._env_step_count = turns.count_env_steps(task, num_steps, latents is not None)
        self._is_time_limit_warning_due = task.uses_default_time_limit
        self._jitted_prepare_rollout = jax.jit(self._prepare_rollout)
        self._act_functions: dict[object, Callable[..., _PackedOutputs]] = {}  # keyed by the policy's tree structure

    def start(
        self,
        policy: BehaviorPolicy,
        seeds: UInt32[np.ndarray, " envs"],
        contexts: Float[np.ndarray, "envs all_contexts"],
        assignment: PolicyAssignment,
        active: Bool[np.ndarray, " envs"],
    ) -> RolloutState:
        task = self.task
        slot_shape = (self.num_envs, task.spec.agents)
        empty_view = View(
            obs=np.zeros((*slot_shape, task.obs.size), task.obs.dtype),
            alive=np.zeros(slot_shape, bool),
            mask=np.ones((*slot_shape, sum(task.actions.choices)), bool) if task.spec.masked else None,
            acting=np.zeros(slot_shape, bool) if task.spec.turn_based else None,
        )
        slots = init_agent_slots(task, empty_view, contexts, assignment, policy.init_state(slot_shape))
        self.env.seed_all(seeds)
        return RolloutState(self._reset_envs(slots, np.flatnonzero(active), seeds, contexts))

    def collect(
        self, state: RolloutState, policy: BehaviorPolicy, seed: Seed, positive_shares: PositiveShares = None
    ) -> tuple[RolloutState, Transition]:
        task = self.task
        slots = state.slots
        randomness, weights = self._jitted_prepare_rollout(policy, seed, positive_shares)
        action_noise, _, resets = jax.tree.map(np.asarray, randomness)
        if not task.obs.images:  # only image encoders are large enough to be faster on a GPU
            weights = move_to_cpu(weights)
        act = self._get_act_function(policy)
        policy_index = slots.policy_index[..., None].astype(np.float32)
        transitions = []
        row_flags = []
        row_counts = np.zeros(slots.episode_step.shape, int)
        for time in range(self._env_step_count):
            view = slots.view
            # Each argument and result of a jitted call adds microseconds of dispatch time, so they are packed.
            inputs = np.concatenate([view.obs, slots.latent, slots.context, policy_index, action_noise[time]], -1)
            arguments = (inputs, view.mask, slots.policy_state)
            new_latent = None if resets is None else resets.latents[time]
            if task.spec.turn_based:
                is_running = turns.find_running_envs(row_counts, self.num_steps)
                if not is_running.any():
                    break
                policy_outputs = _unpack_outputs(act(weights, *turns.take_acting_agents(slots, arguments)))
                pending = turns.begin_steps(slots, policy_outputs)
                next_view, outcome = self._apply_actions(slots, pending.action, view.alive & is_running[:, None])
                next_slots, transition, is_row = turns.record_turn(task, slots, pending, next_view, outcome, new_latent)
                slots = next_slots if is_running.all() else select_where(is_running, next_slots, slots)
                row_flags.append(is_row & is_running[:, None])
                row_counts += row_flags[-1]
            else:
                policy_outputs = _unpack_outputs(act(weights, *arguments))
                next_view, outcome = self._apply_actions(slots, policy_outputs[0], view.alive)
                slots, transition = record_transition(task, slots, policy_outputs, next_view, outcome, new_latent)
            transitions.append(transition if resets is not None else transition._replace(success=outcome.success))
            finished_indices = np.flatnonzero(~slots.view.alive.any(1))
            if resets is not None and finished_indices.size:
                self._warn_of_default_time_limit(slots, outcome)
                entries = (get_reset_indices(time, slots.env_step), np.arange(self.num_envs))
                slots = self._reset_envs(slots, finished_indices, resets.seeds[entries], resets.contexts[entries])
            elif finished_indices.size == self.num_envs:
                break
        steps = jax.tree.map(lambda *fields: np.array(fields), *transitions)
        if task.spec.turn_based:
            steps = turns.pack_rows(steps, np.array(row_flags), self.num_steps)
        return RolloutState(slots), assemble_rollout(task, slots, steps)

    def has_live_agents(self, state: RolloutState) -> bool:
        return bool(state.slots.view.alive.any())

    def render(self, state: RolloutState) -> UInt8[np.ndarray, "height width 3"] | None:
        return self.env.render(0)

    def close(self) -> None:
        self.env.close()

    def _apply_actions(
        self,
        slots: AgentSlots,
        raw_action: Float[AnyArray, "envs agents action"],
        active: Bool[AnyArray, "envs agents"],
    ) -> tuple[View, Outcome]:
        view, outcome = self.env.step(self.task.actions.decode(raw_action), np.asarray(active))
        self._check_finite(slots.env_step + 1, observation=view.obs, reward=outcome.reward, feature=outcome.features)
        return view, outcome

    def _prepare_rollout(
        self, policy: BehaviorPolicy, seed: Seed, positive_shares: PositiveShares
    ) -> tuple[RolloutRandomness, Float[Array, " weights"]]:
        """Sample a rollout's random numbers, and pack the policy's weights into one array."""
        randomness = sample_rollout_randomness(
            self.task,
            self.latents,
            seed,
            noise_size=policy.noise_size,
            num_steps=self._env_step_count,
            num_envs=self._sampled_num_envs,
            positive_shares=positive_shares,
        )
        weights, _ = ravel_pytree(policy)
        return jax.tree.map(lambda field: field[:, : self.num_envs], randomness), weights

    def _get_act_function(self, policy: BehaviorPolicy) -> Callable[..., _PackedOutputs]:
        structure = jax.tree.structure(policy)
        if structure not in self._act_functions:
            policy_shapes = jax.eval_shape(lambda: policy)
            self._act_functions[structure] = jax.jit(partial(self._act_on_packed_inputs, policy_shapes))
        return self._act_functions[structure]

    def _act_on_packed_inputs(
        self,
        policy_shapes: BehaviorPolicy,
        weights: Float[Array, " weights"],
        inputs: Float[Array, "envs agents inputs"],
        mask: Bool[Array, "envs agents options"] | None,
        policy_state: PolicyState,
    ) -> _PackedOutputs:
        """Return the log-probability and the action as one array, and the next policy state."""
        _, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, policy_shapes))
        policy = unravel(weights)
        noise_start = inputs.shape[-1] - policy.noise_size
        index_column = noise_start - 1
        split_indices = [self.task.obs.size, index_column - len(self.task.visible), index_column, noise_start]
        obs, latent, context, policy_index, noise = jnp.split(inputs, split_indices, -1)
        policy_inputs = PolicyInputs(obs, latent, context, mask, policy_index[..., 0].astype(jnp.int32))
        action, log_prob, policy_state = select_actions(policy, policy_inputs, policy_state, noise)
        return jnp.concatenate([log_prob[..., None], action], -1), policy_state

    def _reset_envs(
        self,
        slots: AgentSlots,
        env_indices: Int[np.ndarray, " reset_envs"],
        seeds: UInt32[np.ndarray, " envs"],
        contexts: Float[np.ndarray, "envs all_contexts"],
    ) -> AgentSlots:
        contexts = contexts[env_indices]
        initial_view = self.env.reset(env_indices, seeds[env_indices], self.task.context_to_dict(contexts))
        initial_step = np.zeros(len(env_indices), np.int32)
        self._check_finite(initial_step, observation=initial_view.obs)

        def replace_rows(current: np.ndarray, initial: np.ndarray) -> np.ndarray:
            result = current.copy()  # the last transition still references `current`
            result[env_indices] = initial
            return result

        initial_contexts = (get_visible_contexts(self.task, contexts), get_critic_contexts(self.task, contexts))
        view, context, critic_context, env_step = jax.tree.map(
            replace_rows,
            (slots.view, slots.context, slots.critic_context, slots.env_step),
            (initial_view, *initial_contexts, initial_step),
        )
        return slots._replace(view=view, context=context, critic_context=critic_context, env_step=env_step)

    def _warn_of_default_time_limit(self, slots: AgentSlots, outcome: Outcome) -> None:
        if not self._is_time_limit_warning_due or slots.env_step.max() < self.task.max_steps:
            return
        ended_by_env = outcome.terminated if outcome.truncated is None else outcome.terminated | outcome.truncated
        if not ended_by_env[slots.env_step >= self.task.max_steps].any():
            self._is_time_limit_warning_due = False
            warnings.warn(
                f"{self.task.name} declares no time limit, so an episode was truncated at the default of "
                f"{self.task.max_steps:,} steps. Set max_steps to the intended length.",
                stacklevel=1,
            )

    def _check_finite(self, env_step: Int[AnyArray, " envs"], **fields: Num[AnyArray, "envs agents ..."]) -> None:
        for field, values in fields.items():
            if np.isfinite(values).all():
                continue
            env_index, _, column = np.argwhere(~np.isfinite(np.atleast_3d(values)))[0]
            entry_names = {"observation": self.task.obs.names, "feature": self.task.spec.features}.get(field, [field])
            raise make_non_finite_error(self.task, field, entry_names[column], int(env_step[env_index]))


def _unpack_outputs(packed_outputs: _PackedOutputs) -> PolicyOutputs:
    packed_array, policy_state = packed_outputs
    outputs = np.asarray(packed_array)
    return outputs[..., 1:], outputs[..., 0], policy_state
