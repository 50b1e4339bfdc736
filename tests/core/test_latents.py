import numpy as np
import pytest

from manyways.core.latents import Finite, Sphere, latent_space_from_json, latent_space_to_json
from manyways.numerics.seeding import make_prng_key

SPHERE = Sphere(3, anchor_share=0.25)


@pytest.fixture(scope="module")
def training_latents():
    return SPHERE.sample_for_training(make_prng_key(np.uint32(0)), (4000,))


def test_sphere_samples_unit_latents_and_the_configured_fraction_of_anchors(training_latents):
    norms = np.linalg.norm(training_latents, axis=1)
    assert (norms == 0).mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_allclose(norms[norms > 0], 1, atol=1e-5)


def test_sphere_bin_weights_sum_to_one_with_the_anchor_in_the_first_bin(training_latents):
    weights = SPHERE.compute_bin_weights(training_latents)
    np.testing.assert_allclose(weights.sum(1), 1, atol=1e-5)
    np.testing.assert_array_equal(weights[:, 0], np.linalg.norm(training_latents, axis=1) == 0)


def test_finite_samples_cover_the_members_evenly():
    assert Finite(4).sample(8, np.random.default_rng(0)).sum(0).tolist() == [2, 2, 2, 2]


@pytest.mark.parametrize("space", [SPHERE, Finite(4, anchored=False)])
def test_latent_space_round_trips_through_json(space):
    assert latent_space_from_json(latent_space_to_json(space)) == space
