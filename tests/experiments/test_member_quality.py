import math
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import manyways
from manyways.core.latents import Ball
from manyways.experiments.quality_threshold import IDENTIFICATION_ACCURACY, measure_member_quality
from manyways.policy.family import Family, Member
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy

STORED_RUN = Path(__file__).parents[1] / "stored/format-1/cartpole-plain"
IDENTIFICATION_EPISODES = 100


def make_ball_family(latents, **summary):
    """Return an untrained family on CartPole whose members have `latents`."""
    stored_family = manyways.load(STORED_RUN)
    network = NetworkSettings(kind="modulated", width=16)
    spec = replace(stored_family.policy.spec, latents=Ball(2), network=network)
    rng = np.random.default_rng(0)
    policy = Policy.initialize(spec, rng)
    # At initialization, all latents have the same policy.
    actor = jax.tree.map(lambda leaf: np.float32(leaf + rng.normal(0, 0.2, leaf.shape)), policy.actor)
    family = Family(policy.with_actor(actor), stored_family.config | {"quality": 0.9})
    family.summary.update(seconds=1.0, **summary)
    family.members = {f"m{index}": Member(np.float32(latent)) for index, latent in enumerate(latents)}
    return family


def test_members_with_the_same_latent_are_identified_at_chance():
    row = measure_member_quality(make_ball_family([[1, 0], [1, 0]], identification_episodes=1))
    assert row[IDENTIFICATION_ACCURACY] == pytest.approx(50, abs=5)


def test_identification_uses_the_episode_count_of_selection():
    latents = [[1, 0], [-1, 0]]
    single_episode_row = measure_member_quality(make_ball_family(latents, identification_episodes=1))
    row = measure_member_quality(make_ball_family(latents, identification_episodes=IDENTIFICATION_EPISODES))
    assert row[IDENTIFICATION_ACCURACY] > single_episode_row[IDENTIFICATION_ACCURACY] + 10


def test_family_without_a_selection_has_undefined_member_metrics():
    row = measure_member_quality(make_ball_family([]))
    assert row["Members"] == row["Confirmed"] == 0
    assert math.isnan(row[IDENTIFICATION_ACCURACY])
    assert math.isnan(row["Choosing, s"])
