import pytest

import manyways
from manyways import InputError


def rename_first_member(family):
    family.rename(next(iter(family.members)), "renamed-member")


def test_changes_are_saved(cartpole_run_copy):
    with manyways.edit_run(cartpole_run_copy) as family:
        rename_first_member(family)
    assert "renamed-member" in manyways.load(cartpole_run_copy).members


def test_report_is_refreshed(cartpole_run_copy):
    with manyways.edit_run(cartpole_run_copy) as family:
        rename_first_member(family)
    assert "renamed-member" in (cartpole_run_copy / "report.html").read_text()


def test_exception_discards_changes_and_releases_the_lock(cartpole_run_copy):
    with pytest.raises(RuntimeError), manyways.edit_run(cartpole_run_copy) as family:
        rename_first_member(family)
        raise RuntimeError
    with manyways.edit_run(cartpole_run_copy) as family:
        assert "renamed-member" not in family.members


def test_second_writer_is_rejected(cartpole_run_copy):
    second_edit = manyways.edit_run(cartpole_run_copy)
    with manyways.edit_run(cartpole_run_copy), pytest.raises(InputError, match="Another process"), second_edit:
        pass


def test_saving_a_copy_inside_the_block_still_saves_the_run(cartpole_run_copy, tmp_path):
    with manyways.edit_run(cartpole_run_copy) as family:
        family.save(tmp_path / "backup.safetensors")
        rename_first_member(family)
    assert "renamed-member" in manyways.load(cartpole_run_copy).members
    assert "renamed-member" not in manyways.load(tmp_path / "backup.safetensors").members


def test_standalone_family_file_is_edited_in_place(cartpole_run, tmp_path):
    path = manyways.load(cartpole_run).save(tmp_path / "standalone.safetensors")
    with manyways.edit_run(path) as family:
        rename_first_member(family)
    assert "renamed-member" in manyways.load(path).members
    assert list(tmp_path.iterdir()) == [path]


def test_missing_run_raises_and_creates_nothing(tmp_path):
    with pytest.raises(InputError, match="no family"), manyways.edit_run(tmp_path / "missing"):
        pass
    assert not list(tmp_path.iterdir())
