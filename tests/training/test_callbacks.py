import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from probes import SMALL_PPO

import manyways
from manyways.storage.run_directory import RunDirectory
from manyways.training import loop

STEPS_PER_ITERATION = 320
ARGUMENTS = {"steps": 6 * STEPS_PER_ITERATION, "quality": 0, "settings": SMALL_PPO | {"offer": 2}}


def have_equal_weights(first, second):
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, first.policy, second.policy)))


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory):
    """A run that logs every iteration, and whose callback stops it after three of six."""
    run = SimpleNamespace(path=tmp_path_factory.mktemp("stopped"), updates=[], progress_rows=[])

    def stop_after_three_updates(update):
        run.updates.append(update)
        if len(run.updates) == 3:
            update.stop()

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(loop, "LOG_INTERVAL_SECONDS", 0)
        run.family = manyways.train(
            "cartpole", out=run.path, callback=stop_after_three_updates, progress=run.progress_rows.append, **ARGUMENTS
        )
    return run


def test_the_callback_and_progress_receive_the_rows_of_the_metrics_file(stopped_run):
    rows = RunDirectory(stopped_run.path).read_log()
    assert [update.metrics for update in stopped_run.updates] == stopped_run.progress_rows == rows
    assert [row["steps"] for row in rows] == [320, 640, 960]


def test_each_update_has_the_family_of_its_own_iteration(stopped_run):
    _, second, third = (update.family for update in stopped_run.updates)
    assert (second.summary["steps"], third.summary["steps"]) == (640, 960)
    assert have_equal_weights(third, stopped_run.family)
    assert not have_equal_weights(second, third)


def test_a_stopped_run_selects_members_and_saves_its_family(stopped_run):
    family = manyways.load(stopped_run.path)
    assert family.summary["steps"] == 960
    assert "selection_seconds" in family.summary


def test_a_stopped_run_resumes_to_the_weights_of_an_uninterrupted_one(stopped_run, tmp_path):
    resumed = manyways.resume(
        shutil.copytree(stopped_run.path, tmp_path / "run"), settings={"offer": 0}, progress=False
    )
    assert have_equal_weights(
        resumed, manyways.train("cartpole", progress=False, **ARGUMENTS | {"settings": SMALL_PPO})
    )
