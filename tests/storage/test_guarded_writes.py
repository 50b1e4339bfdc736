"""A write never replaces newer, foreign or unrelated content."""

import io
import os
import shutil
from pathlib import Path

import av
import jax
import numpy as np
import pytest
from PIL import Image

import manyways
from manyways import InputError, Member
from manyways.reports.video import convert_mp4_to_gif, encode_mp4
from manyways.storage.clip_files import write_clip_files
from manyways.storage.guarded_write import FileType, write_files
from manyways.storage.run_directory import RunDirectory

FORMAT_1 = Path(__file__).parent.parent / "stored" / "format-1"
TAGGED_FILE = FileType("a tagged file", b"TAG")


@pytest.fixture
def run(tmp_path):
    return Path(shutil.copytree(FORMAT_1 / "cartpole-plain", tmp_path / "run"))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def add_member(family, name):
    return family.add(name, family.sample(1, seed=0)[0])


def train_further(family, steps):
    """Return another object with other weights, as a later snapshot of the same training has."""
    later = manyways.Family(jax.tree.map(lambda leaf: leaf + steps, family.policy), family.config, {"steps": steps})
    later.training_id = "one training run"
    return later


def test_a_stale_family_does_not_replace_a_later_edit(run):
    stale = manyways.load(run)
    with manyways.edit_run(run) as family:
        add_member(family, "later")
    with pytest.raises(InputError, match="has changed since this family was loaded"):
        stale.save(overwrite=True)
    assert "later" in manyways.load(run).members


def test_a_family_saves_repeatedly_to_its_own_file(run):
    family = manyways.load(run)
    for name in ("first", "second"):
        add_member(family, name)
        family.save()
    assert {"first", "second"} <= set(manyways.load(run).members)


def test_saving_inside_edit_run_uses_its_lock(run):
    with manyways.edit_run(run) as family:
        add_member(family, "saved early")
        family.save()
        assert "saved early" in manyways.load(run).members


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("other", "not loaded from the run"),
        ("run/checkpoint.safetensors", "not a family file"),
        ("run/start.safetensors", "Only training writes"),
        ("notes.txt", "not a family file"),
    ],
)
def test_saving_over_another_run_or_another_kind_of_file_is_rejected(target, message, overwrite, run, tmp_path):
    shutil.copytree(FORMAT_1 / "ppo", tmp_path / "other")
    (tmp_path / "notes.txt").write_text("notes")
    contents = read_files(tmp_path)
    with pytest.raises(InputError, match=message):
        manyways.load(run).save(tmp_path / target, overwrite=overwrite)
    assert read_files(tmp_path) == contents


def test_another_standalone_family_is_replaced_only_with_overwrite(run, tmp_path):
    path = manyways.load(FORMAT_1 / "ppo").save(tmp_path / "standalone.safetensors")
    family = manyways.load(run)
    with pytest.raises(InputError, match="the weights of another family"):
        family.save(path)
    family.save(path, overwrite=True)
    assert manyways.load(path).compute_digest() == family.compute_digest()


def test_only_a_later_snapshot_of_the_same_training_replaces_an_earlier_one(run, tmp_path):
    family = manyways.load(run)
    path = train_further(family, 10).save(tmp_path / "latest.safetensors")
    train_further(family, 30).save(path)
    with pytest.raises(InputError, match="weights after 30 steps, where this family has 20"):
        train_further(family, 20).save(path)


def test_a_copy_with_a_named_member_that_the_family_lacks_is_not_replaced(run, tmp_path):
    family = manyways.load(run)
    add_member(family, "only in the copy")
    path = family.save(tmp_path / "copy.safetensors")
    with pytest.raises(InputError, match="'only in the copy'"):
        manyways.load(run).save(path)


def test_saving_after_a_change_of_directory_writes_the_loaded_file(run, tmp_path, monkeypatch):
    other_run = Path(shutil.copytree(run, tmp_path / "project" / "run"))
    monkeypatch.chdir(tmp_path)
    family = manyways.load("run")
    assert family.source_path == "run"
    monkeypatch.chdir(other_run.parent)
    add_member(family, "new")
    family.save()
    assert family.source_path == str(run)
    assert ["new" in manyways.load(path).members for path in (run, other_run)] == [True, False]


def test_saving_a_backup_does_not_change_the_default_path(run, tmp_path):
    family = manyways.load(run)
    backup = family.save(tmp_path / "backup.safetensors")
    add_member(family, "new")
    family.save()
    assert ["new" in manyways.load(path).members for path in (run, backup)] == [True, False]


def test_a_member_with_a_latent_of_another_size_is_neither_added_nor_saved(run):
    family = manyways.load(run)
    member = Member(np.ones(family.latents.size + 1, np.float32))
    with pytest.raises(InputError, match="latent must be"):
        family.add("x", member)
    family.members["x"] = member
    with pytest.raises(InputError, match="latent must be"):
        family.save()
    assert "x" not in manyways.load(run).members


@pytest.mark.parametrize("name", ["Auf\u200clage", "no\u00a0break", "👩\u200d🚀"])
def test_a_name_may_contain_joiners_and_no_break_spaces(name, run):
    with manyways.edit_run(run) as family:
        add_member(family, name)
    assert name in manyways.load(run).members


@pytest.mark.parametrize("name", ["", " \u200c", "a\nb", "\x1b[31m", "a\u202eb", "\ud800", 3])
def test_a_name_that_is_invisible_or_has_control_characters_is_rejected(name, run):
    with pytest.raises(InputError, match="printable text"):
        add_member(manyways.load(run), name)


def test_replacing_the_policy_discards_the_feature_map(run):
    family = manyways.load(run)
    family.feature_map = "measured with the earlier weights"
    family.policy = train_further(family, 1).policy
    assert family.feature_map is None


def test_a_stale_family_does_not_replace_the_runs_report(run):
    stale = manyways.load(run)
    with manyways.edit_run(run) as family:
        add_member(family, "later")
    with pytest.raises(InputError, match="has changed since"):
        manyways.report(stale)


@pytest.mark.parametrize("name", ["notes.txt", "directory"])
def test_no_file_is_written_if_one_target_has_another_type(name, tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    (tmp_path / "directory").mkdir()
    files = {tmp_path / "new": (b"TAG", TAGGED_FILE), tmp_path / name: (b"TAG", TAGGED_FILE)}
    with pytest.raises(InputError, match=r"which is not a tagged file. Pass a different --out"):
        write_files(files, "--out")
    assert read_files(tmp_path) == {tmp_path / "notes.txt": b"notes"}


def test_no_file_is_replaced_if_the_last_does_not_fit_on_the_disk(tmp_path, monkeypatch):
    paths = [tmp_path / "bot.onnx", tmp_path / "bot.json"]
    write_files(dict.fromkeys(paths, (b"TAG old", TAGGED_FILE)), "--out")
    descriptors = []

    def fail_on_second_file(descriptor):
        descriptors.append(descriptor)
        if len(descriptors) == 2:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_on_second_file)
    with pytest.raises(OSError, match="No space"):
        write_files(dict.fromkeys(paths, (b"TAG new", TAGGED_FILE)), "--out")
    assert read_files(tmp_path) == dict.fromkeys(paths, b"TAG old")


def test_clips_replace_earlier_clips_but_not_other_videos(tmp_path):
    mp4 = encode_mp4([np.full((16, 16, 3), value, np.uint8) for value in (0, 255)], 10, 16)
    clip = (mp4, convert_mp4_to_gif(mp4))
    for _ in range(2):
        write_clip_files(tmp_path, {"1-a": clip})
    with Image.open(tmp_path / "1-a.gif") as gif, av.open(io.BytesIO((tmp_path / "1-a.mp4").read_bytes())) as video:
        assert gif.n_frames == len(list(video.decode(video=0))) == 2
    (tmp_path / "2-b.mp4").write_bytes(mp4)
    with pytest.raises(InputError, match=r"2-b\.mp4, which is not a clip"):
        write_clip_files(tmp_path, {"2-b": clip})


def test_a_saved_search_is_replaced_only_by_its_continuation(run, tmp_path):
    path = tmp_path / "search.json"
    manyways.Search(manyways.load(run), budget=5).save(path)
    stale, current = manyways.Search.load(path), manyways.Search.load(path)
    current.tell(current.ask(), 1.0)
    current.save(path)
    with pytest.raises(InputError, match="trials that this search lacks"):
        stale.save(path)
    stale.save(path, overwrite=True)
    assert manyways.Search.load(path).history == []


def test_archiving_reuses_an_equal_copy_and_never_replaces_another_file(run):
    directory = RunDirectory(run)
    (run / "family-5.safetensors").write_text("another file")
    copies = [directory.archive_file(directory.family, "5") for _ in range(2)]
    assert copies == [run / "family-5-2.safetensors"] * 2
    assert (run / "family-5.safetensors").read_text() == "another file"


def test_a_users_config_in_the_output_directory_is_neither_replaced_nor_resumed(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text('# My notes\nenv = "cartpole"\n')
    with pytest.raises(InputError, match=r"would replace \S+config\.toml. Choose another directory as `out`.$"):
        manyways.train(config, out=tmp_path)
    with pytest.raises(InputError, match="no run to resume, only a config"):
        manyways.resume(tmp_path)
    assert read_files(tmp_path) == {config: b'# My notes\nenv = "cartpole"\n'}
