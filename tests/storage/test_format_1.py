from pathlib import Path

import numpy as np

from manyways.builders.user_code import import_object
from manyways.storage.contents import FileContents
from manyways.storage.migrations import migrate, migrate_config


def test_the_import_path_of_the_scaled_reward_env_is_migrated():
    config = migrate_config({"format": 1, "env": "manyways.experiments.knob:Scaled"}, Path("config.toml"))
    assert import_object(config["env"]).__name__ == "ScaledRewardEnv"


def test_a_users_state_with_the_fields_of_a_built_in_class_is_not_renamed():
    """`steps` and `written` were the replay buffer's fields, and `lead` and `alpha` the quality controller's."""
    unchanged_keys = ["user.counts.steps", "user.counts.written", "user.controller.alpha"]
    stored_keys = [*unchanged_keys, "user.controller.lead"]
    expected_keys = [*unchanged_keys, "user.controller.anchor_lag"]
    contents = FileContents({}, dict.fromkeys(stored_keys, np.zeros(1)), expected_keys=expected_keys)
    assert list(migrate("checkpoint", 1, contents, Path("checkpoint")).arrays) == expected_keys
