"""Whether overrides change the environment or the features that a family was trained with."""

from manyways.api.env_overrides import EnvOverrides, collect_overrides
from manyways.builders.run_spec import matches_stored_config
from manyways.core.task import Task
from manyways.policy.family import Family


def describe_other_env(family: Family, task: Task, overrides: EnvOverrides) -> str | None:
    """Describe `task`, which has `overrides`, or return None if they leave the environment of training unchanged."""
    changes = {
        key: value
        for key, value in collect_overrides(**overrides).items()
        if key != "features" and value != {} and not matches_stored_config(family, {key: value})
    }
    if not changes:
        return None
    changes.pop("env", None)
    details = [f"{key}={value}" if isinstance(value, str | dict) else f"other {key}" for key, value in changes.items()]
    return f"{task.name} ({', '.join(details)})" if details else task.name


def has_other_features(family: Family, overrides: EnvOverrides) -> bool:
    features = overrides.get("features")
    return features is not None and not matches_stored_config(family, {"features": features})
