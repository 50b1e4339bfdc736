from pathlib import Path

import numpy as np
import pytest
from probes import SMALL_PPO, TargetEnv

import manyways

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_example_method_varies_the_free_axis_unless_its_strength_is_zero():
    def train_free_axis_std(strength):
        settings = SMALL_PPO | {"method_args.strength": strength}
        method = f"{EXAMPLES}/method/compass.py:Compass"
        family = manyways.train(
            TargetEnv(), method=method, steps=30_000, quality=0.6, settings=settings, progress=False
        )
        actions = np.array([family.act([2.0, 7], latent, deterministic=True) for latent in family.sample(20, 0)])
        assert actions[:, 0].mean() == pytest.approx(2, abs=0.3)
        return actions[:, 1].std()

    assert train_free_axis_std(0) < 1 < 1.3 < train_free_axis_std(1)


def test_the_example_environment_yields_a_member_for_each_direction():
    family = manyways.train(f"{EXAMPLES}/compiled_env.py:Line", steps=200_000, progress=False)
    positions = [member.features["position"] for member in family.members.values()]
    assert min(positions) < -2 < 2 < max(positions)
