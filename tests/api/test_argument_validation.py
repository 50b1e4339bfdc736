import re

import numpy as np
import pytest

import manyways
from manyways import InputError
from manyways.api.validation import EpisodeCount, QualityFloor, validate_arguments


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: manyways.evaluate("run", episodes=1), "episodes: expected greater than or equal to 2; got 1."),
        (lambda: manyways.evaluate("run", latents=1025), "latents: expected less than or equal to 1024; got 1025."),
        (lambda: manyways.evaluate("run", floor=float("nan")), "floor: expected less than or equal to 1; got nan."),
        (lambda: manyways.evaluate("run", env_args=3), "env_args: expected a valid"),
        (lambda: manyways.compare([]), "runs must contain at least one run"),
        (lambda: manyways.select("run", 0), "n: expected greater than or equal to 1; got 0."),
        (lambda: manyways.select("run", seed="x"), "seed: expected a valid integer"),
        (lambda: manyways.adapt("run", budget=3, trial_episodes=4), "expected at most budget=3; got 4."),
        (lambda: manyways.tournament(["a", "b"], games=1), "games: expected greater than or equal to 2; got 1."),
        (lambda: manyways.train("cartpole", callback=True), "callback: expected a function"),
        (lambda: manyways.load(3), "run must be a Family"),
    ],
)
def test_invalid_argument_raises_input_error_that_names_it(call, message):
    with pytest.raises(InputError, match=re.escape(message)):
        call()


def test_unknown_keyword_raises_type_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'episode'"):
        manyways.evaluate("run", episode=3)


def test_numpy_scalars_are_accepted():
    @validate_arguments
    def get_arguments(episodes: EpisodeCount, floor: QualityFloor):
        return episodes, floor

    assert get_arguments(np.int64(4), np.float32(0.5)) == (4, 0.5)


def test_loading_an_unfinished_run_suggests_resuming(tmp_path):
    (tmp_path / "config.toml").write_text('env = "cartpole"')
    (tmp_path / "metrics.jsonl").touch()  # a config alone may be the user's own file, not a run
    with pytest.raises(InputError, match=re.escape(f"manyways train --resume {tmp_path}")):
        manyways.load(tmp_path)
