"""Rendering of loops as statements in C or C#."""

import math
from collections.abc import Container, Mapping, Sequence

import numpy as np
from jaxtyping import Float32

from manyways.exporters.loop_program import Buffer, Loop, View, allocate_workspace
from manyways.exporters.source_languages import Language

_INDENT = "    "


class LoopRenderer:
    """Renders the bodies of functions that share their constants and the size of their array `work`."""

    def __init__(self, language: Language, prefix: str, scalar_parameters: Container[str]) -> None:
        self.constants: dict[str, Float32[np.ndarray, " size"]] = {}
        self.workspace_size = 1
        self._language = language
        self._prefix = prefix
        self._scalar_parameters = scalar_parameters  # passed by value; all other parameters are arrays
        self._functions = {name: function.format(prefix=prefix) for name, function in language.functions.items()}
        self._constant_names: dict[bytes, str] = {}

    def render_body(self, loops: Sequence[Loop]) -> str:
        offsets, workspace_size = allocate_workspace(loops)
        self.workspace_size = max(self.workspace_size, workspace_size)
        return "\n".join(line for loop in loops for line in self._render_loop(loop, offsets))

    def format_float(self, value: float) -> str:
        """Return the shortest literal that converts to the float32 `value` exactly."""
        if math.isnan(value):
            return self._language.nan
        if math.isinf(value):
            return self._language.infinity if value > 0 else f"-{self._language.infinity}"
        return f"{np.float32(value)!s}f"

    def _render_loop(self, loop: Loop, offsets: Mapping[Buffer, int]) -> list[str]:
        levels = loop.merge_axes()
        headers = [f"for (int i{depth} = 0; i{depth} < {size}; i{depth}++)" for depth, (size, _) in enumerate(levels)]
        elements = []
        hoisted_reads = []
        for index, view in enumerate(loop.views):
            strides = [level_strides[index] for _, level_strides in levels]
            element = self._render_element(view, strides, offsets)
            # A compiler cannot prove that this read from `work` is loop-invariant, and then does not vectorize.
            if levels and not strides[-1] and index >= loop.written_count and view.buffer.values is None:
                hoisted_reads.append(f"float value{index} = {element};")
                element = f"value{index}"
            elements.append(element)
        lines = [" ".join([*headers[-1:], loop.statement.format(*elements, **self._functions)])]
        if hoisted_reads and len(levels) == 1:
            return ["{", *(_INDENT + line for line in hoisted_reads + lines), "}"]
        lines = hoisted_reads + lines
        for header in reversed(headers[:-1]):
            lines = [f"{header} {{", *(_INDENT + line for line in lines), "}"]
        return lines

    def _render_element(self, view: View, strides: Sequence[int], offsets: Mapping[Buffer, int]) -> str:
        buffer = view.buffer
        if buffer.values is not None and not any(strides):
            literal = self.format_float(buffer.values[view.offset])
            return f"({literal})" if literal.startswith("-") else literal
        if buffer.name and buffer.name in self._scalar_parameters:
            return buffer.name
        offset = view.offset + offsets.get(buffer, 0)
        terms = [str(offset)] if offset else []
        for depth, stride in enumerate(strides):
            if stride:
                terms.append(f"i{depth}" if stride == 1 else f"i{depth} * {stride}")
        array_name = buffer.name or "work" if buffer.values is None else self._register_constant(buffer.values)
        return f"{array_name}[{' + '.join(terms) or 0}]"

    def _register_constant(self, values: Float32[np.ndarray, " size"]) -> str:
        new_name = self._language.constant_name.format(prefix=self._prefix, index=len(self.constants))
        name = self._constant_names.setdefault(values.tobytes(), new_name)
        self.constants[name] = values
        return name
