import sys

import pytest

import manyways
from manyways.builders.import_paths import use_user_import_paths
from manyways.builders.user_code import import_object

ENV_SOURCE = """
import gymnasium

def make():
    import {sibling}
    return gymnasium.make({sibling}.ENV_ID)
"""


@pytest.fixture
def reference(tmp_path):
    """A constructor that imports a sibling module when it is called."""
    sibling = f"sibling_{tmp_path.name}"
    (tmp_path / f"{sibling}.py").write_text('ENV_ID = "CartPole-v1"')
    (tmp_path / "my-env.py").write_text(ENV_SOURCE.format(sibling=sibling))
    return f"{tmp_path}/my-env.py:make"


def test_import_restores_sys_path(reference):
    original_path = list(sys.path)
    assert import_object(reference).__name__ == "make"
    assert sys.path == original_path


def test_sibling_is_importable_in_a_later_scope(reference):
    make = import_object(reference)
    with use_user_import_paths():
        assert make().spec.id == "CartPole-v1"


def test_workers_import_siblings_and_training_restores_sys_path(reference):
    original_path = list(sys.path)
    settings = {"workers": 2, "ppo.envs": 2, "ppo.rollout": 8, "network.width": 8, "offer": 0, "report": False}
    family = manyways.train(reference, steps=16, method="plain", quality=0, settings=settings, progress=False)
    assert family.summary["steps"] == 16
    assert sys.path == original_path


def test_unknown_name_suggests_the_nearest(reference):
    with pytest.raises(manyways.InputError, match="Did you mean 'make'"):
        import_object(reference.removesuffix("e"))
