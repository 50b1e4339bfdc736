"""Build an ONNX model, and verify it in onnxruntime."""

import numpy as np
import onnx
import onnxruntime

from manyways.exporters.interface import NOISE, ExportInterface, verify_outputs
from manyways.exporters.jaxpr_translator import trace_graph
from manyways.exporters.onnx_model import build_onnx_model, make_value_info


def build_verified_model(interface: ExportInterface) -> tuple[bytes, dict[str, np.ndarray]]:
    """Return the serialized model, and onnxruntime's outputs for the interface's sample inputs."""
    graph = trace_graph(interface.function, interface.inputs)
    model = build_onnx_model(graph, interface)
    onnx.checker.check_model(model, full_check=True)
    model_bytes = model.SerializeToString()

    names = list(graph.outputs)
    if interface.generates_noise:
        # The tested copy also returns its noise, so that its sampled actions can be compared too.
        model.graph.output.append(make_value_info(NOISE, np.float32, graph.inputs[NOISE].shape))
        names.append(NOISE)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    outputs = dict(zip(names, session.run(names, interface.supplied_inputs), strict=True))
    generated_inputs = {NOISE: outputs.pop(NOISE)} if interface.generates_noise else {}
    verify_outputs(interface.function, interface.supplied_inputs | generated_inputs, outputs)
    return model_bytes, outputs
