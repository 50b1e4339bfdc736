"""What an export computes from which inputs, and the check of its outputs against JAX."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Array

ExportFunction: TypeAlias = Callable[[Mapping[str, Array]], dict[str, Array]]

NOISE = "noise"
SKILL = "skill"
_MAX_MISMATCHES = 2  # rounding can change the choice between two tied actions
_RELATIVE_TOLERANCE = 1e-4
_MIN_OUTPUT_SCALE = 1e-3


@dataclass(frozen=True)
class ExportInterface:
    function: ExportFunction
    inputs: Mapping[str, np.ndarray]  # a batch of samples of each input, for tracing and verification
    opset: int = 17
    generates_noise: bool = False  # the model samples the input `noise` itself
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)  # further outputs, without a batch axis
    metadata: Mapping[str, Any] = field(default_factory=dict)  # further keys of the JSON file

    @property
    def supplied_inputs(self) -> dict[str, np.ndarray]:
        """The inputs that the caller of the export supplies."""
        return {name: values for name, values in self.inputs.items() if name != NOISE or not self.generates_noise}


def verify_outputs(
    function: ExportFunction, inputs: Mapping[str, np.ndarray], actual_outputs: Mapping[str, np.ndarray]
) -> None:
    """Raise a RuntimeError if `actual_outputs` differ from `function(inputs)`."""
    with jax.default_matmul_precision("float32"):
        expected_outputs = jax.device_get(jax.jit(function)(dict(inputs)))
    for name, expected in expected_outputs.items():
        absolute_tolerance = _RELATIVE_TOLERANCE * max(np.abs(expected).max(), _MIN_OUTPUT_SCALE)
        actual = actual_outputs[name].reshape(expected.shape)
        is_close = np.isclose(actual, expected, rtol=_RELATIVE_TOLERANCE, atol=absolute_tolerance)
        mismatch_count = (~is_close.reshape(len(expected), -1).all(1)).sum()
        if mismatch_count > _MAX_MISMATCHES:
            raise RuntimeError(
                f"The exported output {name!r} differs from the policy's on {mismatch_count} of {len(expected)} "
                "inputs; nothing was written."
            )
