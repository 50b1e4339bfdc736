"""Feature functions, and the validation and flattening of their output."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
from jaxtyping import Float

from manyways.core.errors import InputError
from manyways.core.observation_validation import to_numeric_array
from manyways.numerics.array_types import AnyArray

# (obs, action, info) -> {name: number or array}
FeatureFunction = Callable[[Any, Any, Mapping[str, Any]], Mapping[str, Any]]


@dataclass
class InfoKeySelector:
    """A feature function that selects keys of `info`. A key whose `is_required` is False is 0 where it is absent."""

    is_required: Mapping[str, bool]
    seen_keys: set[str] = field(default_factory=set)

    def __call__(self, obs: object, action: object, info: Mapping[str, Any]) -> Mapping[str, Any]:
        self.seen_keys.update(info)
        for key, is_required in self.is_required.items():
            if is_required and key not in info:
                raise InputError(
                    f"{self._describe_unknown_key(key, info)} A mean requires info[{key!r}] at every step. For a key "
                    f"that only some steps have, use total({key}) or final({key})."
                )
        return {key: info.get(key, 0.0) for key in self.is_required}

    def describe_missing_key(self) -> str | None:
        """Describe the first selected key that no `info` has had, if there is one."""
        missing_keys = [key for key in self.is_required if key not in self.seen_keys]
        return self._describe_unknown_key(missing_keys[0], self.seen_keys) if missing_keys else None

    @staticmethod
    def _describe_unknown_key(key: str, known_keys: Iterable[object]) -> str:
        return f"Unknown feature {key!r}: the keys of `info` are {sorted(map(str, known_keys))!r:.400}."


@dataclass
class FeatureReader:
    """Flattens a feature function's output into a vector. The first output fixes the names and sizes."""

    function: FeatureFunction | None
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(
            key if size == 1 else f"{key}[{index}]" for key, size in self.sizes.items() for index in range(size)
        )

    def describe_missing_info_key(self) -> str | None:
        return self.function.describe_missing_key() if isinstance(self.function, InfoKeySelector) else None

    def compute_features(
        self, obs: object, action: object, info: Mapping[str, Any], xp: ModuleType = np
    ) -> Float[AnyArray, " features"]:
        """Call the feature function on one agent's step. `xp` is NumPy or `jax.numpy`."""
        if self.function is None:
            return np.zeros(0, np.float32)
        output = self.function(obs, action, info)
        if not isinstance(output, Mapping) or not output:
            raise InputError(f"The feature function must return {{name: number}}; got {output!r:.80}.")
        values = {}
        for key, value in output.items():
            array = to_numeric_array(value) if xp is np else value
            if array is None or isinstance(array, str | Mapping):
                raise InputError(f"The feature {key!r} must be a number or an array; got {value!r:.80}.")
            values[str(key)] = xp.asarray(array, np.float32).ravel()
        sizes = {key: value.size for key, value in values.items()}
        self.sizes = self.sizes or sizes
        if sizes != self.sizes:
            key = next(key for key in self.sizes | sizes if sizes.get(key) != self.sizes.get(key))
            raise InputError(
                f"The feature {key!r} changed size from {self.sizes.get(key, 0)} to {sizes.get(key, 0)}. "
                "Return every feature at every step."
            )
        return xp.concatenate([values[key] for key in self.sizes])
