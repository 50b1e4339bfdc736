from typing import NamedTuple

import equinox as eqx
import numpy as np
import pytest

from manyways import InputError
from manyways.numerics.stored_keys import stored_keys
from manyways.storage.contents import REPLAY_PREFIX, FileContents
from manyways.storage.headers import ReportHeader
from manyways.storage.migrations import MIGRATIONS, migrate_config
from manyways.storage.serialization import (
    compute_weights_digest,
    flatten_with_keys,
    load_arrays,
    restore_pytree,
    save_arrays,
)

HEADER = ReportHeader(policy_digest="", env_info={}, overlay_indices=[])


@stored_keys("weight", "bias")
class Layer(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray


@stored_keys("weight", "bias")
class RenamedLayer(eqx.Module):
    name: str = eqx.field(static=True)
    kernel: np.ndarray
    offset: np.ndarray


class UndeclaredState(NamedTuple):
    layers: list
    unused: None


def test_renaming_attributes_leaves_a_file_readable(tmp_path):
    path = tmp_path / "layer"
    save_arrays(path, Layer(np.array([1.0]), np.array([2.0])), HEADER)
    arrays, _ = load_arrays(path, ReportHeader)
    restored = restore_pytree(RenamedLayer("layer", np.zeros(1), np.zeros(1)), arrays, path)
    assert (restored.kernel.tolist(), restored.offset.tolist()) == ([1], [2])


def test_a_class_without_declared_keys_uses_its_field_names():
    tree = {"state": UndeclaredState([RenamedLayer("layer", 1, 2)], None)}
    assert flatten_with_keys(tree) == {"state.layers.0.weight": 1, "state.layers.0.bias": 2}


@pytest.mark.parametrize("keys", [("a",), ("a", "a"), ("a", "b", "c")])
def test_a_declaration_needs_one_distinct_key_per_field(keys):
    with pytest.raises(TypeError, match="one distinct stored key"):
        stored_keys(*keys)(UndeclaredState)


def test_restoring_names_a_missing_key(tmp_path):
    with pytest.raises(InputError, match=r"bias should be float64 of shape \(1,\), but is missing"):
        restore_pytree(Layer(np.zeros(1), np.zeros(1)), {"weight": np.zeros(1)}, tmp_path)


def test_unused_replay_rows_are_trimmed_on_save_and_padded_on_restore(tmp_path):
    path = tmp_path / "checkpoint"
    key = f"{REPLAY_PREFIX}reward"
    tree = {key: np.array([[1], [0], [2], [0], [0]])}
    save_arrays(path, tree, HEADER)
    arrays, _ = load_arrays(path, ReportHeader)
    assert len(arrays[key]) == 3
    np.testing.assert_array_equal(restore_pytree(tree, arrays, path)[key], tree[key])


def test_the_weights_digest_depends_on_values_and_not_on_keys():
    digest = compute_weights_digest({"a": np.ones(2), "b": np.zeros(2)})
    assert compute_weights_digest({"z": np.ones(2), "y": np.zeros(2)}) == digest
    assert compute_weights_digest({"a": np.ones(2), "b": np.ones(2)}) != digest


@pytest.mark.parametrize(("version", "expected_env"), [(1, "point-2-3"), (2, "point-3"), (3, "point")])
def test_a_config_passes_through_each_later_migration_in_order(version, expected_env, tmp_path, monkeypatch):
    def make_migration(suffix):
        return lambda contents: FileContents({"env": contents.header["env"] + suffix})

    monkeypatch.setitem(MIGRATIONS, "config", [make_migration("-2"), make_migration("-3")])
    assert migrate_config({"format": version, "env": "point"}, tmp_path) == {"format": 3, "env": expected_env}


@pytest.mark.parametrize(("version", "message"), [(2, "Upgrade manyways"), (0, "positive"), ("1", "positive")])
def test_an_unsupported_config_format_is_rejected(version, message, tmp_path):
    with pytest.raises(InputError, match=message):
        migrate_config({"format": version}, tmp_path)
