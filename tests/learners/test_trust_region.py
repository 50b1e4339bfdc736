import jax.numpy as jnp
import numpy as np
import pytest
from probes import SMALL_PPO, TargetEnv

import manyways
from manyways.learners.trust_region import project_to_trust_region


@pytest.mark.parametrize(("kl", "expected"), [(0.0, 5), (0.05, 5), (0.2, 3), (0.8, 2)])
def test_a_step_is_shortened_by_the_square_root_of_the_excess_kl(kl, expected):
    assert project_to_trust_region(jnp.float32(1), jnp.float32(5), jnp.float32(kl), 0.05) == pytest.approx(expected)


@pytest.mark.parametrize(("max_kl", "expect_learning"), [(0.05, True), (0, False)])
def test_only_the_bounded_update_survives_a_large_learning_rate(max_kl, expect_learning):
    settings = SMALL_PPO | {"ppo.learning_rate": 0.3, "ppo.anneal": False, "ppo.max_kl": max_kl}
    family = manyways.train(TargetEnv(), method="plain", steps=30_000, quality=0, settings=settings, progress=False)
    (latent,) = family.sample(1, seed=0)
    errors = [family.act([target, 7], latent, deterministic=True)[0] - target for target in (1.7, 2.5, 3.3)]
    assert (np.abs(errors).max() < 0.4) == expect_learning
