import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

from manyways.core.action_layout import ActionLayout
from manyways.methods.adap import compute_policy_similarity
from manyways.policy.distribution import Distribution, get_noise_size


def make_categorical(space, logits, mask=None):
    logits = jnp.asarray(logits, jnp.float32)
    empty = logits[..., :0]
    return Distribution.build(ActionLayout.from_space(space, "action"), logits, mask, empty, empty, False)


def make_gaussian(mean, std, squash=False):
    mean = jnp.asarray(mean, jnp.float32)
    layout = ActionLayout.from_space(spaces.Box(-1, 1, mean.shape[-1:]), "action")
    return Distribution.build(layout, mean[..., :0], None, mean, jnp.log(jnp.asarray(std, jnp.float32)), squash)


def make_deterministic_logits(count):
    return 50 * np.eye(count)[:2, None]


@pytest.mark.parametrize(("count", "expected"), [(2, 0.0628), (6, 0.0961)])
def test_two_deterministic_policies_have_the_worked_similarity(count, expected):
    distribution = make_categorical(spaces.Discrete(count), make_deterministic_logits(count))
    np.testing.assert_allclose(
        compute_policy_similarity(distribution, 0.05, jnp.ones(1)), [[1, expected], [expected, 1]], atol=1e-4
    )


def test_smoothing_shrinks_with_many_actions():
    distribution = make_categorical(spaces.Discrete(1000), make_deterministic_logits(1000))
    assert compute_policy_similarity(distribution, 0.05, jnp.ones(1))[0, 1] < 0.01


def test_smoothing_counts_only_legal_actions():
    logits = make_deterministic_logits(1000)
    mask = jnp.broadcast_to(jnp.arange(1000) < 2, logits.shape)
    distribution = make_categorical(spaces.Discrete(1000), logits, mask)
    assert compute_policy_similarity(distribution, 0.05, jnp.ones(1))[0, 1] == pytest.approx(0.0628, abs=1e-4)


def test_gaussian_kl_after_smoothing():
    kl = make_gaussian([[[0.0]], [[1.0]]], [[[0.95]], [[1.95]]]).smoothed(0.05).pairwise_kl()
    np.testing.assert_allclose(kl[..., 0], [[0, np.log(2) + 2 / 8 - 0.5], [-np.log(2) + 5 / 2 - 0.5, 0]], atol=1e-5)


@pytest.fixture(scope="module")
def masked_samples():
    """Choices of two and three options, with probabilities (0.2, 0.8) and (0.25, illegal, 0.75)."""
    space = spaces.MultiDiscrete([2, 3])
    sample_count = 20_000
    logits = np.tile(np.log([0.2, 0.8, 0.1, 5, 0.3]), (sample_count, 1))
    mask = np.tile([True, True, True, False, True], (sample_count, 1))
    distribution = make_categorical(space, logits, jnp.asarray(mask))
    noise = np.random.default_rng(0).random((sample_count, get_noise_size(ActionLayout.from_space(space, "action"))))
    noise[0] = 0
    return distribution, *distribution.sample(jnp.asarray(noise))


def test_choices_of_unequal_size_are_sampled_at_their_probabilities(masked_samples):
    _, action, _ = masked_samples
    assert action[:, 0].mean() == pytest.approx(0.8, abs=0.01)
    assert (action[:, 1] == 2).mean() == pytest.approx(0.75, abs=0.01)


def test_illegal_options_are_never_sampled(masked_samples):
    _, action, _ = masked_samples
    assert not (action[:, 1] == 1).any()


def test_log_prob_equals_the_one_returned_by_sample(masked_samples):
    distribution, action, log_prob = masked_samples
    np.testing.assert_allclose(distribution.log_prob(action), log_prob, atol=1e-5)


def test_entropy_sums_over_choices_and_excludes_illegal_options(masked_samples):
    distribution, _, _ = masked_samples
    assert distribution.entropy()[0] == pytest.approx(stats.entropy([0.2, 0.8]) + stats.entropy([0.25, 0.75]))


@pytest.mark.parametrize("squash", [False, True])
def test_gaussian_samples_have_the_stated_density(squash):
    noise = jnp.asarray(np.random.default_rng(0).random((5000, 2)))
    action, log_prob = make_gaussian(np.full((5000, 1), 0.3), np.full((5000, 1), 0.5), squash).sample(noise)
    action = np.asarray(action[:, 0], float)
    value = np.arctanh(action) if squash else action
    assert stats.kstest(value, stats.norm(0.3, 0.5).cdf).pvalue > 0.01
    np.testing.assert_allclose(
        log_prob, stats.norm.logpdf(value, 0.3, 0.5) - squash * np.log(abs(1 - action**2)), atol=1e-3
    )
