"""Learning tests. Each has a control that would fail it."""

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probes import SMALL_PPO, SMALL_SAC, ConstantRewardEnv, CounterEnv, TargetEnv, train_iterations

import manyways

LEARNERS = {"ppo": SMALL_PPO | {"ppo.gamma": 0.9}, "sac": SMALL_SAC | {"sac.gamma": 0.9, "sac.temperature": 1e-6}}
DUPLEX = {"method": "duplex", "members": 2, "duplex.means": "successor"}


def predict_first_step_values(learner, terminates):
    trainer = train_iterations(ConstantRewardEnv(terminates=terminates), 150, LEARNERS[learner] | DUPLEX)
    state = trainer.learner_state
    _, rollout = trainer.collector.collect(trainer.rollout_state, state.policy, np.uint32(0))
    batch = rollout.flatten().take(jnp.flatnonzero(rollout.episode_step.ravel() == 0))
    values = trainer.learner.build_lens(state).values(batch, batch.latent)
    return {name: float(value.mean()) for name, value in values.items()}


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_time_limit_is_bootstrapped_in_every_stream(learner):
    values = predict_first_step_values(learner, terminates=False)
    assert values["task"] == pytest.approx(10, abs=0.3)
    assert values["horizon"] == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize("learner", LEARNERS)
def test_values_match_their_closed_form_when_termination_coincides_with_the_time_limit(learner):
    values = predict_first_step_values(learner, terminates=True)
    assert values["task"] == pytest.approx((1 - 0.9**5) / 0.1, abs=0.15)
    # The feature is 1 on one step in five, so it standardizes to 2 on that step and -0.5 on the others.
    assert values["successor"] == pytest.approx(2 - 0.5 * (0.9 + 0.9**2 + 0.9**3 + 0.9**4), abs=0.1)


def measure_max_error(family, offset, shift):
    context = {"shift": shift} if family.policy.spec.contexts else None
    targets = np.linspace(1.7, 3.3, 5)
    actions = [
        family.act([x + offset, 7], family.sample(1, 0)[0], context=context, deterministic=True) for x in targets
    ]
    return np.abs(np.array(actions)[:, 0] - targets - shift).max()


@pytest.mark.parametrize(("learner", "steps", "scale"), [("ppo", 40_000, 1e-3), ("sac", 8_000, 1e4)])
def test_the_best_action_is_found_at_any_scale_and_in_a_visible_context(learner, steps, scale):
    arguments = {"method": "plain", "steps": steps, "quality": 0, "settings": LEARNERS[learner], "progress": False}
    env = TargetEnv(offset=1000, reward_scale=scale)
    family = manyways.train(env, context={"shift": (-1, 1)}, **arguments)
    assert max(measure_max_error(family, 1000, shift) for shift in (-0.8, 0.8)) < 0.25
    if learner == "ppo":
        family_without_context = manyways.train(env, randomize={"shift": (-1, 1)}, **arguments)
        assert max(measure_max_error(family_without_context, 1000, shift) for shift in (-0.8, 0.8)) > 0.6


@pytest.mark.parametrize("settings", [SMALL_PPO, SMALL_SAC], ids=["ppo", "sac"])
def test_nested_spaces_with_unusual_bounds_train_and_act(settings):
    actions = spaces.Dict(
        turn=spaces.Box(np.float64([0, -2]), np.float64([5, 2]), dtype=np.float64), fixed=spaces.Box(3, 3)
    )
    observations = spaces.Dict(
        [("room", spaces.Discrete(3, start=-1)), ("eye", spaces.Box(0, 255, (6, 6, 3), np.uint8))]
    )
    # CounterEnv raises on any action outside its space, during warm-up too.
    family = manyways.train(
        lambda: CounterEnv(3, "", observations, actions), steps=700, quality=0, settings=settings, progress=False
    )
    assert actions.contains(family.act(observations.sample(), family.sample(1)[0]))


class UnequalTaskWeights(manyways.Method):
    def weights(self, state, batch, lens):
        return {"task": batch.latent @ jnp.array([1, 0.1])}


def test_a_low_task_weight_does_not_make_a_sac_member_noisy():
    settings = SMALL_SAC | {"members": 2}
    rng = np.random.default_rng(0)
    family = manyways.train(TargetEnv(), method=UnequalTaskWeights, steps=4000, settings=settings, progress=False)
    full, tenth = (np.std([family.act([2.5, 7], latent, rng=rng)[0] for _ in range(200)]) for latent in np.eye(2))
    # Against an entropy term at full weight, the optimal std would be sqrt(10) times as large.
    assert tenth / full == pytest.approx(1, abs=0.5)
