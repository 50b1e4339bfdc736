"""The random numbers of a rollout. They are sampled up front, because XLA is slow at many small samples."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from manyways.core.latents import Ball, LatentSpace, PositiveShares
from manyways.core.task import Task
from manyways.numerics.array_types import AnyArray
from manyways.numerics.seeding import make_prng_key

Seed: TypeAlias = UInt32[AnyArray, ""] | np.uint32


class ResetRandomness(NamedTuple):
    """`get_reset_indices` selects the row of `seeds` and `contexts` with which an environment is reset."""

    latents: Float[Array, "time envs agents latent"]  # for the agent episodes that follow those ending at each time
    seeds: UInt32[Array, "time envs"]
    contexts: Float[Array, "time envs all_contexts"]


class RolloutRandomness(NamedTuple):
    action_noise: Float[Array, "time envs agents noise"]
    env_noise: Float[Array, "time envs env_noise"]
    resets: ResetRandomness | None  # None if each environment runs one episode


def sample_rollout_randomness(
    task: Task,
    latents: LatentSpace | None,
    seed: Seed,
    *,
    noise_size: int,
    num_steps: int,
    num_envs: int,
    positive_shares: PositiveShares = None,
) -> RolloutRandomness:
    action_key, env_key, latent_key, seed_key, context_key = jax.random.split(make_prng_key(seed), 5)
    slot_shape = (num_steps, num_envs, task.spec.agents)
    action_noise = jax.random.uniform(action_key, (*slot_shape, noise_size))
    env_noise = jax.random.uniform(env_key, (num_steps, num_envs, task.spec.noise))
    if latents is None:
        return RolloutRandomness(action_noise, env_noise, None)
    new_latents = latents.sample_for_training(latent_key, (num_steps, num_envs, task.spec.latents_per_env))
    if positive_shares is not None:
        assert isinstance(latents, Ball)
        new_latents = latents.resample_signs(
            new_latents, jnp.asarray(positive_shares), jax.random.fold_in(latent_key, 1)
        )
    resets = ResetRandomness(
        latents=jnp.broadcast_to(new_latents, (*slot_shape, latents.size)),
        seeds=jax.random.bits(seed_key, (num_steps, num_envs)),
        contexts=jnp.asarray(task.sample_contexts(context_key, (num_steps, num_envs))),
    )
    return RolloutRandomness(action_noise, env_noise, resets)
