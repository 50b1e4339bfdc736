from dataclasses import replace

import pytest

from manyways import InputError, Method
from manyways.core.method import RunProperties
from manyways.methods.adap_with_floor import AdapWithFloor
from manyways.methods.diayn import Diayn, DiaynStar
from manyways.methods.domino import Domino
from manyways.methods.duplex import Duplex
from manyways.methods.smerl import Smerl

PYTHON_RUN = RunProperties("ppo", is_jittable=False, has_bounded_continuous_actions=True, has_selected_features=False)


@pytest.mark.parametrize(
    ("method_class", "expected"),
    [(Duplex, "sac"), (Domino, "sac"), (Smerl, "sac"), (AdapWithFloor, "ppo"), (Diayn, "ppo"), (Method, "ppo")],
)
def test_default_learner_for_a_python_env_with_continuous_actions(method_class, expected):
    assert method_class().get_default_learner(PYTHON_RUN) == expected


@pytest.mark.parametrize("overrides", [{"is_jittable": True}, {"has_bounded_continuous_actions": False}])
def test_duplex_defaults_to_ppo_for_a_jax_env_or_discrete_actions(overrides):
    assert Duplex().get_default_learner(replace(PYTHON_RUN, **overrides)) == "ppo"


@pytest.mark.parametrize(
    ("method_class", "overrides", "expected"),
    [
        (AdapWithFloor, {}, {"axes": True}),
        (AdapWithFloor, {"has_floor": False}, {"axes": False}),
        (AdapWithFloor, {"has_member_count": True}, {"axes": False}),
        (AdapWithFloor, {"learner": "sac"}, {"axes": True, "rescue": 0}),
        (Duplex, {"learner": "sac"}, {"gate": True, "rescue": 0, "equal_push": True}),
        (Domino, {"learner": "sac"}, {}),
        (DiaynStar, {}, {"sees": "observation"}),
        (Smerl, {"has_selected_features": True}, {"sees": "features"}),
    ],
)
def test_default_arguments_depend_on_the_run(method_class, overrides, expected):
    assert method_class().get_default_arguments(replace(PYTHON_RUN, **overrides)) == expected


def test_validation_rejects_only_the_listed_learners():
    class OnPolicyMethod(Method):
        refuses = (("sac", "it needs on-policy data."),)

    OnPolicyMethod().validate_run(PYTHON_RUN)
    with pytest.raises(InputError, match="learner=sac is unsupported: it needs on-policy data"):
        OnPolicyMethod().validate_run(replace(PYTHON_RUN, learner="sac"))
