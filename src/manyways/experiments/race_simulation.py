"""Races of a finite family's members and of the reference controller, from the same start states."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from manyways.builders.registry import make_built_in_env
from manyways.core.transition import PolicyInputs, PolicyState
from manyways.envs.racing import Racing, State, reference_action
from manyways.numerics.array_types import AnyArray
from manyways.numerics.seeding import make_prng_key
from manyways.policy.policy import Policy

RACE_COUNT = 32
_ENGINE_POWER = 1.0


class Races(NamedTuple):
    feature_means: dict[str, Float[AnyArray, "*batch"]]  # per-step means, by feature name
    finished: Bool[AnyArray, "*batch"]
    best_lap_seconds: Float[AnyArray, "*batch"]
    overtakes: Int[AnyArray, "*batch"]


class RaceResults(NamedTuple):
    members: Races  # batch axes [members, races]
    reference: Races  # batch axis [races]


class _RaceState(NamedTuple):
    env_state: State
    policy_state: PolicyState
    is_running: Bool[Array, ""]


def simulate_races(policy: Policy, env_name: str, track: int, grip: float) -> RaceResults:
    return jax.device_get(_compile_races(env_name, track)(policy, grip))


@functools.cache
def _compile_races(env_name: str, track: int) -> Callable[[Policy, float], RaceResults]:
    env = make_built_in_env(env_name, {"track": track})
    assert isinstance(env, Racing)

    @jax.jit
    def simulate_all_drivers(policy: Policy, grip: Float[Array, ""]) -> RaceResults:
        member_count = policy.spec.latents.size
        keys = jax.random.split(make_prng_key(np.uint32(0)), RACE_COUNT)
        simulate_race = functools.partial(_simulate_race, env, policy, grip)
        simulate_driver = jax.vmap(simulate_race, in_axes=(None, 0))
        races = jax.vmap(simulate_driver, in_axes=(0, None))(jnp.arange(member_count + 1), keys)
        return RaceResults(
            members=jax.tree.map(lambda leaf: leaf[:member_count], races),
            reference=jax.tree.map(lambda leaf: leaf[member_count], races),
        )

    return simulate_all_drivers


def _simulate_race(
    env: Racing, policy: Policy, grip: Float[Array, ""], driver_index: Int[Array, ""], key: PRNGKeyArray
) -> Races:
    """Run one race of member `driver_index`, or of the reference controller if it equals the member count."""
    assert env.spec.max_steps is not None
    member_count = policy.spec.latents.size
    context = {"grip": grip, "power": jnp.asarray(_ENGINE_POWER)}
    latent = jax.nn.one_hot(driver_index, member_count)[None]

    def step_race(race: _RaceState, noise: Float[Array, "1 noise"]) -> tuple[_RaceState, Float[Array, " features"]]:
        inputs = PolicyInputs(env.view(race.env_state).obs, latent, jnp.array([[grip, _ENGINE_POWER]]), None)
        member_action, _, policy_state = policy.act(inputs, race.policy_state, noise)
        controller_action = reference_action(env, race.env_state, context)
        action = jnp.where(driver_index < member_count, member_action.clip(-1, 1), controller_action)
        next_state, outcome = env.step(race.env_state, action, jnp.zeros(0), context)
        env_state = jax.tree.map(lambda new, old: jnp.where(race.is_running, new, old), next_state, race.env_state)
        is_running = race.is_running & ~outcome.terminated[0]
        return _RaceState(env_state, policy_state, is_running), outcome.features[0] * race.is_running

    noise = jax.random.uniform(jax.random.fold_in(key, 1), (env.spec.max_steps, 1, policy.noise_size))
    start = _RaceState(env.reset(key, context), policy.init_state((1,)), jnp.asarray(True))
    end, features = jax.lax.scan(step_race, start, noise)
    timing = end.env_state.timing
    step_count = timing.time * env.spec.fps
    return Races(
        feature_means=dict(zip(env.spec.features, features.sum(0) / step_count, strict=True)),
        finished=end.is_running & (timing.laps > 0),
        best_lap_seconds=timing.best_lap,
        overtakes=end.env_state.overtakes,
    )
