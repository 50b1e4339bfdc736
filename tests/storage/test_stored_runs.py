"""tests/stored holds runs as each release wrote them, with that release's results. They are never regenerated."""

import json
import shutil
import warnings
from contextlib import closing
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from stored_user_code import CameraLine, CountingMethod, MaskedLine

import manyways
from manyways.builders.run_spec import load_run_spec
from manyways.reports.report_data import ReportData
from manyways.storage.contents import REPLAY_PREFIX, FileContents, pad_rows
from manyways.storage.digests import compute_values_digest
from manyways.storage.headers import CheckpointHeader, ReportHeader
from manyways.storage.migrations import migrate
from manyways.storage.run_directory import RunDirectory
from manyways.storage.serialization import flatten_with_keys, load_arrays, restore_pytree
from manyways.training.trainer import Trainer

FORMAT_1 = Path(__file__).parent.parent / "stored" / "format-1"
RUN_NAMES = sorted(file.parent.name for file in FORMAT_1.glob("*/config.toml"))
USER_CODE = {
    "user-duplex-sac-images-history": {"env": CameraLine},
    "user-masks": {"env": MaskedLine, "method": CountingMethod},
}
# These two record one deterministic action. The others record the sampled actions of a sequence of observations.
MEMBER_FIELDS_SINCE_FORMAT_1 = {"success_rate": None, "measured_in": None}
SINGLE_ACTION_RUN_NAMES = ["ppo", "sac"]
each_run = pytest.mark.parametrize("name", RUN_NAMES)


def read_expected(name):
    return json.loads((FORMAT_1 / name / "expected.json").read_text())


def copy_run(name, tmp_path):
    return Path(shutil.copytree(FORMAT_1 / name, tmp_path / "run"))


def sample_actions(family, expected):
    agent = family.agent("pinned", np.random.default_rng(0))
    return [agent.act(obs, context=expected["context"], mask=expected["mask"]) for obs in expected["observations"]]


@each_run
def test_members_are_equal_before_and_after_saving_in_the_current_format(name, tmp_path):
    stored = manyways.load(FORMAT_1 / name)
    resaved = manyways.load(stored.save(tmp_path))
    expected = {key: fields | MEMBER_FIELDS_SINCE_FORMAT_1 for key, fields in read_expected(name)["members"].items()}
    for family in (stored, resaved):
        assert {key: member.as_json() for key, member in family.members.items()} == expected


@each_run
def test_actions_are_equal(name):
    family = manyways.load(FORMAT_1 / name)
    expected = read_expected(name)
    if name in SINGLE_ACTION_RUN_NAMES:
        action = family.agent("kept").act(expected["obs"], context=expected["context"], deterministic=True)
        np.testing.assert_allclose(action, expected["action"], atol=1e-5)
    else:
        np.testing.assert_allclose(sample_actions(family, expected), expected["actions"], atol=1e-5)


@each_run
def test_a_search_asks_for_the_same_latent(name):
    assert manyways.Search.load(FORMAT_1 / name / "search.json").ask().tolist() == read_expected(name)["next_trial"]


@each_run
def test_the_report_is_rendered_from_the_stored_record(name, tmp_path):
    run = copy_run(name, tmp_path)
    record = (run / "record.safetensors").read_bytes()
    with manyways.edit_run(run) as family:
        family.rename(next(iter(family.members)), "renamed-member")
    assert "renamed-member" in (run / "report.html").read_text()
    assert (run / "record.safetensors").read_bytes() == record


def test_a_record_keeps_its_clips():
    run = FORMAT_1 / "point-domino-sac-history"
    family = manyways.load(run)
    report_data = ReportData.load(run / "record.safetensors", family)
    assert b"ftyp" in report_data.get_clip(family.latent("pinned"))[:12]


def test_migrating_a_record_separates_the_overlay_from_the_clips():
    header = {"weights": "", "venue": {}, "pictured": [0]}
    contents = migrate("record", 1, FileContents(header, {"files.0": "mp4", "files.picture": "png"}), FORMAT_1)
    assert contents.arrays == {"clips.0": "mp4", "overlay": "png"}


def test_a_record_does_not_match_other_weights():
    family = manyways.load(FORMAT_1 / "ppo")
    _, header = load_arrays(FORMAT_1 / "ppo" / "record.safetensors", ReportHeader)
    assert family.matches_digest(header.policy_digest)
    family.policy = jax.tree.map(lambda leaf: leaf + 1, family.policy)
    assert not family.matches_digest(header.policy_digest)


@each_run
def test_renaming_a_checkpoints_keys_keeps_every_array(name):
    path = FORMAT_1 / name / "checkpoint.safetensors"
    arrays, _ = load_arrays(path, CheckpointHeader)
    arrays.pop("rollout.slots.policy_index", None)  # new in format 2
    assert compute_values_digest(arrays.values()) == compute_values_digest(safetensors.numpy.load_file(path).values())


@each_run
def test_a_checkpoint_has_exactly_the_arrays_of_the_trainers_state(name):
    run_directory = RunDirectory(FORMAT_1 / name)
    with closing(Trainer(load_run_spec(run_directory, USER_CODE.get(name, {})))) as trainer:
        rollout_state = trainer.rollout_state if trainer.collector.resumable else None
        template = {"learner": trainer.learner_state, "rollout": rollout_state}
        split_stacked = trainer.policy.spec.frame_stack.split_stacked
    arrays, _ = load_arrays(run_directory.checkpoint, CheckpointHeader, split_stacked)
    restored = flatten_with_keys(restore_pytree(template, arrays, run_directory.checkpoint))
    assert restored.keys() == arrays.keys()
    for key, array in arrays.items():
        expected = pad_rows(array, len(restored[key])) if key.startswith(REPLAY_PREFIX) else array
        np.testing.assert_array_equal(restored[key], expected)


@pytest.mark.parametrize(
    "name", ["point-domino-sac-history", "farmworld-adap-images-history", "user-duplex-sac-images-history"]
)
def test_resuming_gives_the_weights_that_the_storing_release_gave(name, tmp_path):
    expected = read_expected(name)["resumed"]
    run = copy_run(name, tmp_path)
    steps = 2 * manyways.load(run).summary["steps"]
    family = manyways.resume(run, steps=steps, progress=False, **USER_CODE.get(name, {}))
    assert family.summary["steps"] == expected["steps"]
    assert "pinned" in family.members
    np.testing.assert_allclose(family.policy.actor.network.head.weight, expected["head_weights"], atol=1e-5)


@pytest.mark.parametrize("name", SINGLE_ACTION_RUN_NAMES)
def test_resuming_continues_the_step_count_and_the_return_statistics(name, tmp_path):
    expected = read_expected(name)
    run = copy_run(name, tmp_path)
    config = run / "config.toml"  # member selection and the report would take most of the time
    config.write_text(config.read_text().replace("offer = 6", "offer = 0").replace("report = true", "report = false"))
    rows = []
    family = manyways.resume(run, steps=manyways.load(run).summary["steps"] + 1, progress=rows.append)
    assert "kept" in family.members
    assert rows[0]["steps"] == expected["steps_after_one_more"]
    assert rows[0]["anchor_return"] == pytest.approx(expected["anchor_return"], rel=0.2)


@pytest.mark.parametrize(("name", "env"), [("cartpole-plain", "cartpole"), ("point-domino-sac-history", "point")])
def test_a_warm_start_continues_the_optimizer_and_warns_of_nothing(name, env, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # a warm start warns of any state that it did not inherit
        manyways.train(env, start_from=FORMAT_1 / name, steps=1, out=tmp_path, settings={"offer": 0}, progress=False)
    key = "learner.actor_optimizer_state.1.count"
    before, after = (
        load_arrays(run / "checkpoint.safetensors", CheckpointHeader)[0] for run in (FORMAT_1 / name, tmp_path)
    )
    assert after[key] >= before[key] > 1
