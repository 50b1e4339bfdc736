import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import SMALL_PPO, SMALL_SAC, TargetEnv
from typer.testing import CliRunner

import manyways
from manyways import Ball, InputError, Range
from manyways.builders.run_spec import build_run_spec
from manyways.cli import app
from manyways.core.episode_log import EpisodeLog
from manyways.core.method import Lens, Setup, TrainingStatistics
from manyways.core.transition import Transition
from manyways.methods.axis_discovery import update_directions
from manyways.methods.axis_statistics import AxisStatistics
from manyways.methods.episode_features import EpisodeFeatureModel
from manyways.methods.preference import Preference, compute_positive_shares
from manyways.methods.quality_controller import QualityController

FLOOR = 0.9
MODULATED = {"network.kind": "modulated", "ppo.learning_rate": 0.003}


def make_steps(**fields):
    count = len(fields["latent"])
    defaults = {
        "context": np.zeros((count, 0)),
        "valid": np.ones(count, bool),
        "terminated": np.ones(count, bool),
        "truncated": np.zeros(count, bool),
    }
    arrays = {name: jnp.asarray(value) for name, value in (defaults | fields).items()}
    return Transition(**dict.fromkeys(Transition._fields) | arrays)


def test_training_latents_cover_the_anchor_the_axes_and_the_surface():
    latents = np.asarray(Ball(16).sample_for_training(jax.random.key(0), (4000,)))
    radii = np.linalg.norm(latents, axis=-1)
    assert radii.max() <= 1 + 1e-6
    assert (radii == 0).mean() == pytest.approx(1 / 8, abs=0.02)
    assert (radii > 0.9999).mean() == pytest.approx(7 / 8 * 0.55, abs=0.03)
    assert (np.count_nonzero(latents, axis=-1) == 1).mean() == pytest.approx(7 / 8 * 0.4, abs=0.03)


def test_resampled_signs_follow_the_shares_and_keep_the_magnitudes():
    space = Ball(2)
    latents = space.sample_for_training(jax.random.key(0), (4000,))
    resampled = np.asarray(space.resample_signs(latents, jnp.array([0.8, 0.3]), jax.random.key(1)))
    np.testing.assert_array_equal(np.abs(resampled), np.abs(latents))
    np.testing.assert_allclose((resampled > 0).sum(0) / (resampled != 0).sum(0), [0.8, 0.3], atol=0.03)


def test_the_half_axis_that_moved_farther_gets_more_episodes():
    axes = AxisStatistics(None, jnp.ones(3), jnp.ones(3), offsets=jnp.array([[2.5, 0, 50], [0.5, -1, 0]]))
    np.testing.assert_allclose(compute_positive_shares(axes), [0.75, 0.5, 0.8], atol=1e-5)


def test_price_of_a_feature_is_two_slacks_for_each_offset():
    """The gain is 100, so the slack is 10. The ends have moved the feature's total by +4 and -2."""
    setup = Setup(Ball(1), 1, (), FLOOR, num_agent_slots=3000, feature_aggregations=("total",))
    latent = np.tile([[0.0], [1], [-1]], (1000, 1))
    features = np.where(latent > 0, 4, 2) * latent
    steps = make_steps(
        latent=latent,
        features=features,
        feature_weights=features * 0 + 1,
        earned=np.full(3000, 100.0),
        episode_step=np.zeros(3000),
    )
    statistics = TrainingStatistics.initialize(setup).with_random_baseline(jnp.zeros(1), jnp.zeros((1, 0)), setup)
    statistics = statistics.update(steps, setup)
    lens = Lens(setup, statistics, {"task": 1e4}, None, None, None, {"axes": jnp.ones(1)})
    method = Preference(named_axes=1)

    @jax.jit
    def compute_weights():
        state = method.observe(method.init(setup, 1, None), steps, lens, None)
        return method.weights(state, steps, lens)

    weights = compute_weights()
    prices = weights["axes"][:3, 0] / weights["task"][:3] / statistics.features.std[0]
    np.testing.assert_allclose(prices, [0, 20 / 4, -20 / 2], rtol=0.01)


def test_episode_log_returns_the_latest_episodes_of_this_run_only():
    """The first rows are from before an extension, which moved the progress back."""
    log = EpisodeLog.initialize(1, 1)
    for progress, count in ((1.0, 2040), (0.8, 4), (0.9, 5), (0.95, 6)):
        steps = make_steps(
            latent=np.zeros((2048, 1)), earned=np.full(2048, progress), terminated=np.arange(2048) < count
        )
        log = log.add(steps, jnp.zeros((2048, 1)), progress)
    np.testing.assert_allclose(log.select_since(0.85).returns, [0.95] * 6 + [0.9] * 5)
    assert len(log.select_since(0.5).returns) == 15


def test_controller_has_the_right_sign_when_noise_is_three_times_the_slack():
    """The positive end is at quality 0.7 and the negative end at 1. The context shifts returns by ten slacks."""
    setup = Setup(Ball(1), 1, (Range(-1, 1),), FLOOR)
    statistics = TrainingStatistics.initialize(setup).with_random_baseline(jnp.zeros(1), jnp.zeros((1, 1)), setup)
    lens = Lens(setup, statistics, {}, None, None, None)

    @jax.jit
    def update(controller, steps):
        controller = controller.update(steps, lens)
        return controller, controller.compute_error(0.85, lens)

    rng = np.random.default_rng(0)
    controller = QualityController.initialize(setup)
    errors = []
    for _ in range(300):
        latent = rng.choice([-1.0, 0, 1], (16, 1))
        context = rng.uniform(-1, 1, (16, 1))
        returns = 100 - 30 * (latent[:, 0] > 0) + 100 * context[:, 0] + rng.normal(0, 30, 16)
        controller, error = update(controller, make_steps(latent=latent, context=context, earned=returns))
        errors.append(error)
    positive_end, negative_end = np.transpose(errors[50:])
    assert positive_end.max() < 0 < negative_end.min()
    assert positive_end.mean() == pytest.approx(-1, abs=0.2)
    assert negative_end.mean() == pytest.approx(1, abs=0.2)


def test_episode_excess_counts_only_earlier_steps():
    """One slot, whose episodes have four steps, a mean feature of 1 and a total feature of 4."""
    setup = Setup(Ball(1), 2, (), FLOOR, feature_aggregations=("mean", "total"))
    is_last = np.arange(4) == 3

    def make_episode(values):
        return make_steps(
            latent=np.zeros((4, 1)),
            features=np.stack([values, values], -1),
            feature_weights=np.stack([np.ones(4), is_last], -1),
            earned=np.zeros(4),
            terminated=is_last,
            episode_step=np.arange(4),
        )

    model = EpisodeFeatureModel.initialize(setup).update(make_episode(np.ones(4)), setup, jnp.float32(1))
    excess = model.compute_episode_excess(make_episode(np.array([3.0, 3, 0, 0])), setup)
    np.testing.assert_allclose(excess.T, [[0, 0.5, 1, 0.75], [0, 0, 2, 2]], atol=1e-4)


def test_found_axes_turn_toward_the_features_that_respond():
    directions = np.float32([[0.6, 0, 0.8], [0, 1, 0]])
    for _ in range(20):
        directions = update_directions(directions, jnp.array([[5.0, 0, 0], [0, 3, 0]]), jnp.float32(0.5))
    np.testing.assert_allclose(directions, np.eye(3)[:2], atol=0.02)


def test_only_the_first_found_axis_keeps_a_response_that_all_axes_share():
    directions = np.linalg.qr(np.ones((3, 3)) + np.eye(3))[0].astype(np.float32)
    for _ in range(20):
        directions = update_directions(directions, jnp.tile(jnp.array([5.0, 0, 0]), (3, 1)), jnp.float32(0.5))
    np.testing.assert_allclose(directions[:, 0], [1, 0, 0], atol=0.02)


@pytest.mark.parametrize(
    ("overrides", "expect_magnitudes"),
    [({}, True), ({"method": "plain"}, True), ({"method": "duplex"}, False), ({"adap": {"axes": False}}, False)],
)
def test_default_features_include_magnitudes_except_in_the_papers_methods(overrides, expect_magnitudes):
    task = build_run_spec("CartPole-v1", overrides).task
    values, _ = task.select_features(np.zeros((1, 0)), np.float32([[1, -2, 3, -4]]), np.zeros(1, bool))
    assert values[0].tolist() == [1, -2, 3, -4] + [1, 2, 3, 4] * expect_magnitudes
    assert ("|obs[1]|" in task.feature_names) == expect_magnitudes


@pytest.mark.parametrize(
    ("env", "overrides", "method"),
    [
        ("cartpole", {"features": ["position"]}, "preference"),
        ("cartpole", {"features": ["position"], "members": 3}, "duplex"),
        ("cartpole", {"features": ["position"], "duplex": {"strength": 2}}, "duplex"),
        ("cartpole", {}, "adap"),
        ("racing", {}, "duplex"),
        ("racing", {"features": ["slip"]}, "preference"),
    ],
)
def test_named_features_select_the_default_method(env, overrides, method):
    assert build_run_spec(env, overrides).config.method == method


def test_preference_rejects_a_member_count():
    with pytest.raises(InputError, match="members=3 is unsupported"):
        build_run_spec("cartpole", {"method": "preference", "members": 3})


@pytest.fixture(scope="module")
def target_family():
    settings = SMALL_PPO | MODULATED | {"offer": 3}
    return manyways.train(TargetEnv(), features=["free"], steps=60_000, settings=settings, progress=False)


def test_requested_feature_value_is_met(target_family):
    low, high = target_family.feature_ranges["free"]
    assert low < -1.2 < 1.2 < high
    for target in (-1.0, 0.3, 1.0):
        latent = target_family.find_latent({"free": target})
        task_action, free_action = target_family.act([2.0, 7], latent, deterministic=True)
        assert task_action == pytest.approx(2, abs=0.3)
        assert free_action == pytest.approx(target, abs=0.25)


def test_target_adds_a_measured_member(target_family):
    member = manyways.target(target_family, {"free": 1.0}, name="right")
    assert target_family.members["right"].kept
    assert member.features["free"] == pytest.approx(1, abs=0.1)
    assert member.quality >= FLOOR


@pytest.mark.parametrize(
    ("settings", "expect_diversity"),
    [
        (SMALL_PPO | MODULATED | {"features": ["free"], "preference.strength": 0, "steps": 60_000}, False),
        (SMALL_PPO | MODULATED | {"adap.alpha": 0, "steps": 60_000}, True),
        (SMALL_SAC | {"features": ["free"], "steps": 10_000}, True),
    ],
    ids=["control", "found-axes", "sac"],
)
def test_axis_ends_differ_only_with_the_preference_term(settings, expect_diversity):
    family = manyways.train(TargetEnv(), settings=settings, progress=False)
    ends = np.concatenate([np.eye(family.latents.size), -np.eye(family.latents.size)])
    actions = np.array([family.act([2.0, 7], latent, deterministic=True) for latent in ends])
    assert actions[:, 0].mean() == pytest.approx(2, abs=0.3)
    assert (np.ptp(actions[:, 1]) > 1.5) == expect_diversity


def test_target_command_stores_the_member(cartpole_run_copy):
    target = np.mean(manyways.load(cartpole_run_copy).feature_ranges["position"])
    arguments = ["target", str(cartpole_run_copy), f"position={target}", "--name", "center", "--json"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    stored = manyways.load(cartpole_run_copy).members["center"]
    assert json.loads(result.stdout)["features"] == stored.features
    assert stored.features["position"] == pytest.approx(target, abs=0.1)


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["position=99"], "outside the range"),
        (["position"], "FEATURE=NUMBER"),
        (["position=0,5"], "FEATURE=NUMBER"),
        (["position=0", "position=1"], "two targets"),
    ],
)
def test_target_command_rejects_bad_targets(cartpole_run_copy, assignments, message):
    result = CliRunner().invoke(app, ["target", str(cartpole_run_copy), *assignments])
    assert result.exit_code == 2
    assert message in result.stderr
