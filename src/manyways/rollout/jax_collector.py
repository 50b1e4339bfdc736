"""The collector for JAX environments: a rollout is one `lax.scan`."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt8, UInt32

from manyways.core.env import Env, Outcome, View
from manyways.core.errors import EnvError
from manyways.core.latents import LatentSpace, PositiveShares
from manyways.core.task import Task, get_flat_view
from manyways.core.transition import BehaviorPolicy, PolicyAssignment, PolicyInputs, PolicyState, Transition
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import expand_trailing_dims
from manyways.numerics.devices import ONE_DEVICE, Devices
from manyways.numerics.seeding import make_prng_key
from manyways.numerics.tree_selection import select_where
from manyways.rollout import turns
from manyways.rollout.randomness import ResetRandomness, Seed, sample_rollout_randomness
from manyways.rollout.state import RolloutState, get_critic_contexts, get_visible_contexts, init_agent_slots
from manyways.rollout.step import (
    assemble_rollout,
    get_reset_indices,
    make_non_finite_error,
    record_transition,
    select_actions,
)


class _EpisodeStart(NamedTuple):
    env_state: PyTree[Array]
    view: View
    context: Float[Array, "envs all_contexts"]


class _ResetBuffer(NamedTuple):
    """The start of each environment's next episode."""

    starts: _EpisodeStart
    is_used: Bool[Array, " envs"]


RowCounts = Int[Array, "envs agents"]
_Carry = tuple[RolloutState, _ResetBuffer | None, RowCounts | None]


class _StepInputs(NamedTuple):
    time: Int[Array, ""]
    action_noise: Float[Array, "envs agents noise"]
    env_noise: Float[Array, "envs env_noise"]
    new_latent: Float[Array, "envs agents latent"] | None


class JaxCollector:
    resumable = True

    def __init__(
        self,
        task: Task,
        env: Env,
        num_envs: int,
        num_steps: int,
        latents: LatentSpace | None,
        devices: Devices = ONE_DEVICE,
    ) -> None:
        self.task = task
        self.env = env
        self.num_envs = num_envs
        self.num_steps = num_steps
        self.latents = latents
        self.devices = devices
        self._jitted_init_state = jax.jit(self._init_state)
        self._jitted_rollout = devices.compile(self.rollout)

    def start(
        self,
        policy: BehaviorPolicy,
        seeds: UInt32[np.ndarray, " envs"],
        contexts: Float[np.ndarray, "envs all_contexts"],
        assignment: PolicyAssignment,
        active: Bool[np.ndarray, " envs"],
    ) -> RolloutState:
        return self._jitted_init_state(seeds, contexts, assignment, policy.init_state(assignment.shape), active)

    def collect(
        self, state: RolloutState, policy: BehaviorPolicy, seed: Seed, positive_shares: PositiveShares = None
    ) -> tuple[RolloutState, Transition]:
        state, steps, flags = self._jitted_rollout(state, policy, seed, positive_shares)
        non_finite_flags = np.asarray(flags)
        if non_finite_flags.any():
            raise self._describe_non_finite_value(steps, non_finite_flags)
        return state, steps

    def rollout(
        self, state: RolloutState, policy: BehaviorPolicy, seed: Seed, positive_shares: PositiveShares = None
    ) -> tuple[RolloutState, Transition, Bool[Array, "time 3"]]:
        """The pure form of `collect`. Instead of raising, it flags non-finite observations, rewards and features."""
        env_step_count = turns.count_env_steps(self.task, self.num_steps, self.latents is not None)
        action_noise, env_noise, resets = sample_rollout_randomness(
            self.task,
            self.latents,
            seed,
            noise_size=policy.noise_size,
            num_steps=env_step_count,
            num_envs=self.num_envs,
            positive_shares=positive_shares,
        )

        def step(carry: _Carry, inputs: _StepInputs) -> tuple[_Carry, tuple[Transition, Bool[Array, "..."] | None]]:
            state, reset_buffer, row_counts = carry
            if row_counts is None:
                state, transition = self._step_envs(state, policy, inputs)
                is_row = None
            else:
                state, transition, is_row = self._play_turns(state, policy, inputs, row_counts)
                row_counts = row_counts + is_row
            if resets is not None and reset_buffer is not None:
                state, reset_buffer = self._reset_finished_envs(state, reset_buffer, resets, inputs.time)
            return (state, reset_buffer, row_counts), (transition, is_row)

        # The current state is only a placeholder of the right shapes, so every entry is marked as used.
        empty_buffer = (
            None if resets is None else _ResetBuffer(_get_episode_start(state), jnp.ones(self.num_envs, bool))
        )
        new_latents = None if resets is None else resets.latents
        inputs = _StepInputs(jnp.arange(env_step_count), action_noise, env_noise, new_latents)
        row_counts = jnp.zeros_like(state.slots.episode_step) if self.task.spec.turn_based else None
        initial_carry: _Carry = self.devices.shard((state, empty_buffer, row_counts))
        final_carry, outputs = jax.lax.scan(step, initial_carry, inputs)
        state, _, _ = final_carry
        steps, is_row = outputs
        if is_row is not None:
            steps = turns.pack_rows(steps, is_row, self.num_steps)
        steps = self.devices.replicate(assemble_rollout(self.task, state.slots, steps))
        alive = jnp.asarray(steps.alive)
        # A sum is finite only if its terms are, and is much cheaper than testing each term.
        flags = [(~jnp.isfinite(values.sum(-1)) & alive).any(1) for values in _get_checked_fields(steps).values()]
        return self.devices.shard(state), steps, jnp.stack(flags, 1)

    def has_live_agents(self, state: RolloutState) -> bool:
        return bool(np.asarray(state.slots.view.alive).any())

    def render(self, state: RolloutState) -> UInt8[np.ndarray, "height width 3"] | None:
        env_state, context = jax.tree.map(lambda field: np.asarray(field)[0], (state.env_state, state.context))
        return self.env.draw(env_state, self.task.context_to_dict(context))

    def close(self) -> None:
        """A JAX environment holds no resources."""

    def _get_views(self, env_state: PyTree[Array]) -> View:
        return jax.vmap(partial(get_flat_view, self.env, self.task.obs))(env_state)

    def _reset_envs(self, seeds: UInt32[Array, " envs"], contexts: Float[Array, "envs all_contexts"]) -> _EpisodeStart:
        reset_envs = jax.vmap(self.env.reset)
        context = self.task.context_to_dict(contexts)
        try:
            env_state = reset_envs(jax.vmap(make_prng_key)(seeds), context)
        except NotImplementedError:  # some samplers, such as `jax.random.poisson`, need the slower Threefry
            env_state = reset_envs(jax.vmap(partial(jax.random.key, impl="threefry2x32"))(seeds), context)
        # Weakly typed arrays in the initial state would make the second rollout compile again.
        env_state = jax.tree.map(lambda field: field.astype(field.dtype), env_state)
        return _EpisodeStart(env_state, self._get_views(env_state), contexts)

    def _init_state(
        self,
        seeds: UInt32[Array, " envs"],
        contexts: Float[Array, "envs all_contexts"],
        assignment: PolicyAssignment,
        policy_state: PolicyState,
        active: Bool[Array, " envs"],
    ) -> RolloutState:
        env_state, view, _ = self._reset_envs(seeds, contexts)
        view = view._replace(alive=view.alive & active[:, None])
        return RolloutState(init_agent_slots(self.task, view, contexts, assignment, policy_state), env_state, contexts)

    def _step_envs(
        self, state: RolloutState, policy: BehaviorPolicy, inputs: _StepInputs
    ) -> tuple[RolloutState, Transition]:
        slots = state.slots
        mask = None if slots.view.mask is None else jnp.asarray(slots.view.mask)
        policy_inputs = PolicyInputs(slots.view.obs, slots.latent, slots.context, mask, slots.policy_index)
        policy_outputs = select_actions(policy, policy_inputs, slots.policy_state, inputs.action_noise)
        env_state, next_view, outcome = self._apply_actions(state, policy_outputs[0], inputs.env_noise)
        slots, transition = record_transition(self.task, slots, policy_outputs, next_view, outcome, inputs.new_latent)
        return RolloutState(slots, env_state, state.context), transition

    def _play_turns(
        self, state: RolloutState, policy: BehaviorPolicy, inputs: _StepInputs, row_counts: RowCounts
    ) -> tuple[RolloutState, Transition, Bool[Array, "envs agents"]]:
        """`_step_envs` for a turn-based game. It also returns which slots' transitions are rows of the rollout."""
        slots = state.slots
        mask = None if slots.view.mask is None else jnp.asarray(slots.view.mask)
        policy_inputs = PolicyInputs(slots.view.obs, slots.latent, slots.context, mask, slots.policy_index)
        arguments = turns.take_acting_agents(slots, (policy_inputs, slots.policy_state, inputs.action_noise))
        pending = turns.begin_steps(slots, select_actions(policy, *arguments))
        env_state, next_view, outcome = self._apply_actions(state, pending.action, inputs.env_noise)
        slots, transition, is_row = turns.record_turn(self.task, slots, pending, next_view, outcome, inputs.new_latent)
        is_running = turns.find_running_envs(row_counts, self.num_steps)
        next_state = select_where(is_running, RolloutState(slots, env_state, state.context), state)
        return next_state, transition, jnp.asarray(is_row & is_running[:, None])

    def _apply_actions(
        self, state: RolloutState, raw_action: Float[AnyArray, "envs agents action"], noise: Float[Array, "envs noise"]
    ) -> tuple[PyTree[Array], View, Outcome]:
        action = self.task.actions.decode(raw_action)
        context = self.task.context_to_dict(jnp.asarray(state.context))
        env_state, outcome = jax.vmap(self.env.step)(state.env_state, action, noise, context)
        return env_state, self._get_views(env_state), outcome

    def _reset_finished_envs(
        self, state: RolloutState, reset_buffer: _ResetBuffer, resets: ResetRandomness, time: Int[Array, ""]
    ) -> tuple[RolloutState, _ResetBuffer]:
        slots = state.slots
        is_finished = ~jnp.any(slots.view.alive, axis=1)

        def refill_buffer(_: _ResetBuffer) -> _ResetBuffer:
            entries = (get_reset_indices(time, slots.env_step), jnp.arange(self.num_envs))
            starts = self._reset_envs(resets.seeds[entries], resets.contexts[entries])
            return _ResetBuffer(starts, jnp.zeros_like(is_finished))

        # A reset can cost as much as many steps, so the buffer is refilled only when a used entry is needed. The loop
        # runs at most once; under `vmap`, a `cond` would run its branch at every step.
        starts, is_used = jax.lax.while_loop(
            lambda buffer: jnp.any(buffer.is_used & is_finished), refill_buffer, reset_buffer
        )
        env_state, view, context = jax.tree.map(
            lambda initial, current: jnp.where(expand_trailing_dims(is_finished, initial), initial, current),
            starts,
            _get_episode_start(state),
        )
        slots = slots._replace(
            view=view,
            context=jnp.asarray(get_visible_contexts(self.task, context)),
            critic_context=get_critic_contexts(self.task, context),
            env_step=jnp.where(is_finished, 0, slots.env_step),
        )
        return RolloutState(slots, env_state, context), _ResetBuffer(starts, is_used | is_finished)

    def _describe_non_finite_value(self, steps: Transition, flags: Bool[np.ndarray, "time 3"]) -> EnvError:
        time, field_index = np.argwhere(flags)[0]
        field, values = list(_get_checked_fields(steps).items())[field_index]
        magnitudes = np.abs(np.asarray(values[time]))
        magnitudes[~np.asarray(steps.alive)[time]] = 0
        slot, column = np.unravel_index(magnitudes.argmax(), magnitudes.shape)
        entry_names = {"observation": self.task.obs.names, "feature": self.task.feature_names}.get(field, [field])
        return make_non_finite_error(self.task, field, entry_names[column], int(steps.episode_step[time, slot]) + 1)


def _get_episode_start(state: RolloutState) -> _EpisodeStart:
    return _EpisodeStart(state.env_state, state.slots.view, jnp.asarray(state.context))


def _get_checked_fields(steps: Transition) -> dict[str, Float[Array, "time slots entries"]]:
    return {"observation": steps.next_obs, "reward": steps.reward[..., None], "feature": steps.features}
