import resource

import numpy as np
import pytest

from manyways.storage.headers import ReportHeader
from manyways.storage.serialization import load_arrays, save_arrays

HEADER = ReportHeader(policy_digest="", env_info={}, overlay_indices=[])


def test_a_saved_file_has_default_permissions(tmp_path):
    save_arrays(tmp_path / "stored", {"a": np.ones(3)}, HEADER)
    (tmp_path / "other").touch()
    assert (tmp_path / "stored").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_saving_removes_the_temporary_files_of_a_killed_writer(tmp_path):
    (tmp_path / ".stored.partial").mkdir()
    (tmp_path / ".stored.partial" / ".tmp123").touch()
    save_arrays(tmp_path / "stored", {"a": np.ones(3)}, HEADER)
    assert [file.name for file in tmp_path.iterdir()] == ["stored"]


def test_a_failed_write_keeps_the_previous_file(tmp_path):
    path = tmp_path / "stored"
    save_arrays(path, {"a": np.ones(3)}, HEADER)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(OSError, match=r"stored could not be written.*too large"):
            save_arrays(path, {"a": np.ones(2**20)}, HEADER)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    arrays, _ = load_arrays(path, ReportHeader)
    assert arrays["a"].tolist() == [1, 1, 1]
    assert list(tmp_path.iterdir()) == [path]
