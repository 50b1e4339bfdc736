import itertools
import warnings

import pytest
from gymnasium import wrappers
from gymnasium.vector import SyncVectorEnv
from probes import SMALL_PPO, CounterEnv, train_iterations

import manyways
from manyways import InputError
from manyways.builders.run_spec import build_run_spec
from manyways.pipeline.env_validation import check_env_before_training


def list_warnings(env, **overrides):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_env_before_training(build_run_spec(env, overrides).task)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("make_env", "name"),
    [
        (lambda: wrappers.ClipReward(wrappers.NormalizeObservation(CounterEnv()), 0, 1), "NormalizeObservation"),
        (lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([CounterEnv])), "NormalizeReward"),
        (lambda: SyncVectorEnv([lambda: wrappers.NormalizeReward(CounterEnv())]), "NormalizeReward"),
    ],
)
def test_train_rejects_a_stateful_normalizing_wrapper(make_env, name):
    with pytest.raises(InputError, match=f"wrapped in .*{name}"):
        manyways.train(make_env, steps=1, progress=False)


def test_frozen_normalizing_wrapper_is_accepted():
    def make_env():
        env = wrappers.NormalizeObservation(CounterEnv())
        env.update_running_mean = False
        return env

    assert list_warnings(make_env) == []


class FinalInfoEnv(CounterEnv):
    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        return obs, reward, terminated, truncated, {"score": 1} if terminated else {}


def test_key_of_the_final_step_is_found_after_a_long_episode():
    assert list_warnings(FinalInfoEnv, features=["final(score)"], env_args={"length": 200}) == []


def test_key_that_never_appears_is_an_error_that_lists_the_keys():
    with pytest.raises(InputError, match=r"'scroe': the keys of `info` are \['score'\]"):
        list_warnings(FinalInfoEnv, features=["total(scroe)"])


def test_mean_of_an_intermittent_key_suggests_total_and_final():
    with pytest.raises(InputError, match=r"at every step.*total\(score\) or final\(score\)"):
        list_warnings(FinalInfoEnv, features=["score"])


def test_only_the_context_without_an_effect_warns():
    (message,) = list_warnings("CartPole-v1", randomize={"gravity": (5, 15), "screen_width": (1, 2)})
    assert "'screen_width' changes nothing" in message


def test_one_huge_feature_value_leaves_the_feature_statistics_unchanged():
    call_counter = itertools.count()

    def compute_features(obs, action, info):
        return {"step": 1e6 if next(call_counter) == 200 else obs[0]}

    settings = SMALL_PPO | {"features": compute_features, "method": "plain", "quality": 0, "workers": 1}
    statistics = train_iterations(CounterEnv, 1, settings).learner_state.statistics.features
    assert next(call_counter) > 200
    # The values are 1, 2 and 3.
    assert statistics.mean.item() == pytest.approx(2, abs=0.1)
    assert statistics.variance.item() == pytest.approx(2 / 3, abs=0.1)
