import json
import random
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from probes import SMALL_PPO, corrupt_random_entry

import manyways
from manyways import InputError
from manyways.builders.run_spec import build_run_spec
from manyways.core.config_base import unflatten_keys
from manyways.storage.digests import compute_checksum
from manyways.storage.migrations import MIGRATIONS
from manyways.training.trainer import Trainer

STORED_RUN = Path(__file__).parent.parent / "stored" / "format-1" / "cartpole-plain"


@pytest.fixture
def run_directory(tmp_path):
    """A run whose family file has the current format."""
    directory = Path(shutil.copytree(STORED_RUN, tmp_path / "run"))
    manyways.load(directory).save()
    return directory


def count_rejections(path, contents, original):
    """Load each of `contents` from `path`. A load must raise an error that names the file, or give equal weights."""
    rejection_count = 0
    for content in contents:
        path.write_bytes(content)
        try:
            loaded = manyways.load(path)
        except InputError as error:
            rejection_count += str(path) in str(error)
        else:
            jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, (loaded.policy, original.policy)))
    return rejection_count


def test_corrupt_bytes_are_rejected_or_leave_the_weights_unchanged(run_directory, tmp_path):
    content = (run_directory / "family.safetensors").read_bytes()
    rng = np.random.default_rng(0)

    def corrupt(truncate):
        corrupted = bytearray(content)
        index = rng.integers(len(content))
        corrupted[index] ^= rng.integers(1, 256)
        return corrupted[:index] if truncate else corrupted

    contents = (corrupt(truncate=attempt % 3 == 0) for attempt in range(300))
    assert count_rejections(tmp_path / "corrupt.safetensors", contents, manyways.load(run_directory)) > 290


def test_an_invalid_header_with_a_valid_checksum_is_rejected_or_leaves_the_weights_unchanged(run_directory, tmp_path):
    file = run_directory / "family.safetensors"
    arrays = safetensors.numpy.load_file(file)
    with safetensors.safe_open(file, "numpy") as opened:
        metadata = opened.metadata()
    rng = random.Random(0)

    def corrupt_header():
        text = json.dumps(corrupt_random_entry(json.loads(metadata["header"]), rng))
        return safetensors.numpy.save(arrays, metadata | {"header": text, "sha256": compute_checksum(text, arrays)})

    contents = (corrupt_header() for _ in range(200))
    assert count_rejections(tmp_path / "invalid.safetensors", contents, manyways.load(run_directory)) > 40


def test_other_safetensors_files_are_not_loaded_as_families(tmp_path):
    safetensors.numpy.save_file({"w": np.zeros(2)}, tmp_path / "model.safetensors")
    for path in (tmp_path / "model.safetensors", STORED_RUN / "checkpoint.safetensors"):
        with pytest.raises(InputError, match="not a manyways family file"):
            manyways.load(path)


def test_a_family_of_a_later_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    family = manyways.load(STORED_RUN)
    with monkeypatch.context() as patch:
        patch.setitem(MIGRATIONS, "family", [*MIGRATIONS["family"], lambda contents: contents])
        family.save(tmp_path / "newer.safetensors")
    with pytest.raises(InputError, match="Upgrade manyways"):
        manyways.load(tmp_path / "newer.safetensors")


@pytest.mark.parametrize("reference_template", ["{directory}/side_effect.py:make", "side_effect:SideEffect-v0"])
def test_a_stored_run_never_imports_code(reference_template, run_directory, tmp_path, monkeypatch):
    import_marker = tmp_path / "imported"
    (tmp_path / "side_effect.py").write_text(f"open({str(import_marker)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "side_effect", raising=False)
    reference = reference_template.format(directory=tmp_path)
    family = manyways.load(run_directory)
    family.config["env"] = reference
    family.save()
    config = run_directory / "config.toml"
    config.write_text(config.read_text().replace('"cartpole"', repr(reference)))

    for function in (manyways.evaluate, manyways.select, manyways.adapt, manyways.resume):
        with pytest.raises(InputError, match=f"--env {reference}"):
            function(run_directory)
    assert not import_marker.exists()

    # The control: the same reference is imported when the caller passes it.
    with pytest.raises(InputError):
        manyways.evaluate(run_directory, env=reference)
    assert import_marker.exists()


def test_resuming_from_a_corrupt_checkpoint_changes_no_file(run_directory):
    checkpoint = run_directory / "checkpoint.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    contents = {file: file.read_bytes() for file in run_directory.iterdir()}
    with pytest.raises(InputError, match="corrupt"):
        manyways.resume(run_directory, steps=10**6)
    assert {file: file.read_bytes() for file in contents} == contents


def set_pole_length(env, length):
    env.unwrapped.length = length
    env.unwrapped.polemass_length = 0.1 * length


def test_a_stored_context_setter_must_be_passed_again(tmp_path):
    context = {"length": (0.4, 0.8, set_pole_length)}
    run_spec = build_run_spec("CartPole-v1", unflatten_keys(SMALL_PPO | {"quality": 0}) | {"context": context})
    with closing(Trainer(run_spec)) as trainer:
        manyways.Family(trainer.policy, run_spec.config.as_dict(), {"steps": 0, "episode_length": 20}).save(tmp_path)
    with pytest.raises(InputError, match=r"--context length=0.4:0.8@test_family_files:set_pole_length"):
        manyways.evaluate(tmp_path)
    lengths = []
    manyways.evaluate(tmp_path, episodes=2, latents=1, context={"length": (2, 2, lambda env, x: lengths.append(x))})
    assert set(lengths) == {2}


def test_importing_does_not_initialize_a_jax_backend():
    program = "import manyways.api, manyways.cli, jax._src.xla_bridge as x; print(x.backends_are_initialized())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
