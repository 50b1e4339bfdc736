"""Microseconds for one action at width 64: onnxruntime, `family.act`, and Stable-Baselines3's `predict`.

python benchmarks/latency.py .venv-peers/bin/python
"""

import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

import manyways

SB3_SCRIPT = """
import statistics, timeit, numpy, torch, stable_baselines3
torch.set_num_threads(1)
model, obs = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", device="cpu"), numpy.zeros(4, "f")
print(1e4 * statistics.median(timeit.repeat(lambda: model.predict(obs), number=100, repeat=50)))
"""


def measure_microseconds(call: Callable[[], object]) -> float:
    return 1e4 * statistics.median(timeit.repeat(call, number=100, repeat=50))


def measure_onnxruntime(model: object) -> float:
    session = onnxruntime.InferenceSession(model)
    inputs = {
        model_input.name: np.full((1, model_input.shape[1]), 0.5, np.float32) for model_input in session.get_inputs()
    }
    return measure_microseconds(partial(session.run, ["action"], inputs))


def main() -> None:
    inputs = [helper.make_tensor_value_info("obs", TensorProto.FLOAT, ["batch", 4])]
    outputs = [helper.make_tensor_value_info("action", TensorProto.FLOAT, ["batch", 4])]
    graph = helper.make_graph([helper.make_node("Relu", ["obs"], ["action"])], "minimal", inputs, outputs)
    minimal_model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    print(f"onnxruntime, a graph of one node: {measure_onnxruntime(minimal_model.SerializeToString()):.1f}")
    for kind in ("multiplicative", "concatenation"):
        settings = {"network.kind": kind, "offer": 0}
        family = manyways.train("CartPole-v1", steps=12_000, settings=settings, progress=False)
        latent = family.sample(1, 0)[0]
        with tempfile.TemporaryDirectory() as directory:
            family_latency = measure_onnxruntime(manyways.export(family, f"{directory}/a.onnx"))
            member_latency = measure_onnxruntime(manyways.export(family, f"{directory}/a.onnx", member=latent))
        act_latency = measure_microseconds(partial(family.act, np.zeros(4, np.float32), latent))
        print(
            f"{kind}: onnxruntime {family_latency:.1f}, with a fixed member {member_latency:.1f}; "
            f"family.act {act_latency:.1f}"
        )
    print(f"Stable-Baselines3: {float(subprocess.check_output([sys.argv[1], '-c', SB3_SCRIPT])):.1f}")


if __name__ == "__main__":
    main()
