import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probes import CounterEnv, collect_rollouts

from manyways import InputError
from manyways.builders.run_spec import build_run_spec
from manyways.core.transition import Transition
from manyways.learners.replay_buffer import ReplayBuffer
from manyways.numerics.seeding import make_prng_key

KEY = make_prng_key(np.uint32(0))
EPISODE_LENGTH = 5


def make_rollout(start_time):
    """Return four steps of one slot, whose reward is the time."""
    time = jnp.arange(start_time, start_time + 4)[:, None]
    episode_step = time % EPISODE_LENGTH
    unused_fields = ("obs", "mask", "latent", "context", "action", "log_prob", "features", "next_obs")
    return Transition(
        **dict.fromkeys(unused_fields, jnp.zeros((4, 1, 1))),
        reward=time * 1.0,
        terminated=episode_step == EPISODE_LENGTH - 1,
        truncated=jnp.zeros((4, 1), bool),
        valid=jnp.ones((4, 1), bool),
        episode_step=episode_step,
        earned=(episode_step + 1) * (2 * time - episode_step) / 2,
    )


@pytest.fixture(scope="module")
def sequences():
    """Three-step sequences from a buffer of 12 rows, after 28 have been written."""
    replay = ReplayBuffer.initialize(make_rollout(0), capacity=12)
    add = jax.jit(ReplayBuffer.add)
    for start_time in range(0, 28, 4):
        replay = add(replay, make_rollout(start_time))
    return jax.jit(ReplayBuffer.sample, static_argnums=(2, 3))(replay, KEY, 300, 3)


def test_sequences_come_from_the_rows_that_are_not_overwritten(sequences):
    assert set(np.asarray(sequences.reward[0], int)) == set(range(16, 26))


def test_a_sequence_is_valid_only_within_its_first_episode(sequences):
    episode = np.asarray(sequences.reward, int) // EPISODE_LENGTH
    np.testing.assert_array_equal(sequences.valid, episode == episode[:1])


def test_final_return_is_known_only_for_episodes_that_are_stored_completely(sequences):
    episode = np.asarray(sequences.reward[0], int) // EPISODE_LENGTH
    # The episode from time 15 has lost its first step, and the one from 25 has not ended.
    np.testing.assert_array_equal(sequences.final_return[0], np.where(episode == 4, 20 + 21 + 22 + 23 + 24, np.nan))


def test_pixels_are_stored_as_bytes_next_to_float_entries():
    space = spaces.Dict(a=spaces.Box(-9, 9, (2,)), eye=spaces.Box(0, 255, (4, 4, 3), np.uint8), z=spaces.Discrete(2))
    task = build_run_spec(lambda: CounterEnv(observation_space=space), {}).task
    rollout = collect_rollouts(task)
    replay = ReplayBuffer.initialize(rollout, 48, task.obs.images).add(rollout)
    assert sum(segment[0, 0].nbytes for segment in replay.transitions.obs) == 4 * 2 + 48 + 4 * 2
    sampled_obs = np.asarray(replay.sample(jax.random.key(0), 5, 1).obs[0])
    assert (sampled_obs[:, None] == rollout.flatten().obs[None]).all(-1).any(1).all()


def test_a_capacity_above_the_memory_limit_is_rejected():
    with pytest.raises(InputError, match=r"exceeds the limit of 16 GB\. Lower sac\.replay"):
        ReplayBuffer.initialize(make_rollout(0), capacity=10**9)
