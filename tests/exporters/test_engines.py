"""Feeds and decodes the models as Unity ML-Agents and the Godot RL Agents plugin do."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from untrained_families import add_skill_calibration, compute_flat_actions, make_family, sample_steps

import manyways

STEP_COUNT = 40
SKILL = 0.37


def list_unity_sensors(case, step):
    """Images are channel-first in [0, 1]. The vector sensor comes last."""
    extra = [*step.context.values(), *step.latent, *([SKILL] if case == "recurrent" else [])]
    if case == "nested":
        return [step.obs["eye"].transpose(2, 0, 1) / 255, [*np.eye(3)[step.obs["z"]], *extra]]
    if case == "history":
        (first, second), image, box = step.obs
        return [image / 255, [*np.eye(2)[first], *np.eye(3)[second], *box, *extra]]
    return [[*step.obs, *extra]]


def decode_unity_action(space, continuous, discrete):
    """Consume Unity's two action buffers in the order of the space."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.values() if isinstance(space, spaces.Dict) else space
        return [value for child in children for value in decode_unity_action(child, continuous, discrete)]
    size = int(np.prod(space.shape))
    if isinstance(space, spaces.Box):
        return [next(continuous) for _ in range(size)]
    return list(np.array([next(discrete) for _ in range(size)]) + np.ravel(getattr(space, "start", 0)))


@pytest.fixture(scope="module", params=["masked", "narrow", "nested", "history", "recurrent"])
def unity_export(request, tmp_path_factory):
    family = add_skill_calibration(make_family(request.param))
    skill = "input" if request.param == "recurrent" else None
    path = manyways.export(family, tmp_path_factory.mktemp("unity") / "bot.onnx", format="unity", skill=skill)
    return request.param, family, onnx.load(path)


def open_session_with_noise_output(original_model):
    model = onnx.ModelProto.FromString(original_model.SerializeToString())
    model.graph.output.append(onnx.helper.make_tensor_value_info("noise", onnx.TensorProto.FLOAT, None))
    onnxruntime.set_seed(0)
    return onnxruntime.InferenceSession(model.SerializeToString())


def test_unity_buffers_hold_the_actions_of_act(unity_export):
    case, family, model = unity_export
    spec = family.policy.spec
    session = open_session_with_noise_output(model)
    steps = sample_steps(family, STEP_COUNT)
    memory = np.zeros((1, 1, spec.memory_size), np.float32)
    actions = {"": [], "deterministic_": []}
    noise_rows = []
    for step in steps:
        feed = {f"obs_{index}": np.float32([sensor]) for index, sensor in enumerate(list_unity_sensors(case, step))}
        feed |= {"action_masks": np.float32([step.mask])} if spec.actions.choices else {}
        feed |= {"recurrent_in": memory} if spec.memory_size else {}
        outputs = dict(zip([output.name for output in session.get_outputs()], session.run(None, feed), strict=True))
        memory = outputs.get("recurrent_out")
        noise_rows.append(outputs["noise"][0])
        for prefix, rows in actions.items():
            buffers = [iter(outputs.get(f"{prefix}{kind}_actions", [[]])[0]) for kind in ("continuous", "discrete")]
            rows.append(decode_unity_action(spec.actions.space, *buffers))
    assert len(np.unique(noise_rows, axis=0)) == STEP_COUNT
    replayed_rng = SimpleNamespace(random=lambda *arguments: noise_rows.pop(0))
    skill = SKILL if case == "recurrent" else 1
    expected = compute_flat_actions(family, steps, deterministic=False, rng=replayed_rng, skill=skill)
    np.testing.assert_allclose(actions[""], expected, atol=1e-4)
    if not spec.memory_size:  # recurrent_out follows the sampled action
        expected = compute_flat_actions(family, steps, deterministic=True)
        np.testing.assert_allclose(actions["deterministic_"], expected, atol=1e-5)


def test_unity_reads_its_constants_from_a_run_on_zeros(unity_export):
    case, _, model = unity_export
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feed = {item.name: np.zeros([1, *item.shape[1:]], np.float32) for item in session.get_inputs()}
    outputs = dict(zip([output.name for output in session.get_outputs()], session.run(None, feed), strict=True))
    expected = {
        "masked": {"memory_size": [0], "discrete_action_output_shape": [[5]]},
        "narrow": {"memory_size": [0], "continuous_action_output_shape": [3]},
        "nested": {
            "memory_size": [0],
            "continuous_action_output_shape": [3],
            "discrete_action_output_shape": [[2, 4, 3]],
        },
        "history": {
            "memory_size": [99],
            "continuous_action_output_shape": [4],
            "discrete_action_output_shape": [[2, 2, 3]],
        },
        "recurrent": {
            "memory_size": [32],
            "continuous_action_output_shape": [3],
            "discrete_action_output_shape": [[2, 4, 3]],
        },
    }[case] | {"version_number": [3]}
    constants = {name: value for name, value in outputs.items() if not name.endswith(("_actions", "_out"))}
    assert {name: value.tolist() for name, value in constants.items()} == expected
    for name, value in outputs.items():
        assert value.dtype == (np.int64 if name.endswith("discrete_actions") else np.float32)
    assert model.opset_import[0].version == 15


def decode_godot_action(output, action_space):
    """Follow the plugin: an argmax that starts at 0, a clamp, and a skipped log std unless all keys are continuous."""
    is_continuous = all(entry["action_type"] == "continuous" for entry in action_space)
    has_means_only = is_continuous and len(output) == sum(entry["size"] for entry in action_space)
    values = []
    index = 0
    for entry in action_space:
        block = output[index : index + entry["size"]]
        if entry["action_type"] == "discrete":
            values.append(block.argmax() if block.max() > 0 else 0)
            index += entry["size"]
        else:
            low, high = np.array(entry["low"]), np.array(entry["high"])
            values += list(low + (high - low) * (block.clip(-1, 1) + 1) / 2)
            index += entry["size"] * (1 if has_means_only else 2)
    assert index == len(output)
    return values


def build_godot_feed(case, step):
    obs = {"z": np.eye(3)[step.obs["z"]], "eye": step.obs["eye"].ravel()} if case == "nested" else {"obs": step.obs}
    obs["latent"] = step.latent
    obs |= {"context": list(step.context.values())} if step.context else {"action_mask": step.mask}
    return {key: np.float32([values]) for key, values in obs.items()} | {"state_ins": np.float32([1])}


@pytest.mark.parametrize(("case", "starts"), [("masked", [-2]), ("narrow", [0, 0, 0]), ("nested", [0, 0, 0, 0, 0, -1])])
def test_godot_decodes_the_greedy_actions_of_act(case, starts, tmp_path):
    family = make_family(case)
    family.policy.actor.network.head.bias[: sum(family.policy.spec.actions.choices)] -= 5  # makes all logits negative
    session = onnxruntime.InferenceSession(manyways.export(family, tmp_path / "bot.onnx", format="godot"))
    action_space = json.loads((tmp_path / "bot.json").read_text())["godot"]["action_space"]
    steps = sample_steps(family, STEP_COUNT)
    actions = []
    for step in steps:
        output, _ = session.run(["output", "state_outs"], build_godot_feed(case, step))
        actions.append(decode_godot_action(output[0], action_space))
    assert session.get_outputs()[0].shape == ["batch", output.shape[1]]
    np.testing.assert_allclose(
        np.add(actions, starts), compute_flat_actions(family, steps, deterministic=True), atol=1e-5
    )


@pytest.mark.parametrize(("case", "starts", "skill"), [("masked", [-2], SKILL), ("narrow", [0, 0, 0], "input")])
def test_godot_decodes_the_sampled_actions_of_act_at_a_skill(case, starts, skill, tmp_path):
    family = add_skill_calibration(make_family(case))
    path = manyways.export(family, tmp_path / "bot.onnx", format="godot", skill=skill)
    session = open_session_with_noise_output(onnx.load(path))
    action_space = json.loads((tmp_path / "bot.json").read_text())["godot"]["action_space"]
    steps = sample_steps(family, STEP_COUNT)
    skill_feed = {"skill": np.float32([[SKILL]])} if skill == "input" else {}
    results = [session.run(["output", "noise"], build_godot_feed(case, step) | skill_feed) for step in steps]
    actions = [decode_godot_action(output[0], action_space) for output, _ in results]
    replayed_rng = SimpleNamespace(random=lambda *arguments: results.pop(0)[1][0])
    expected = compute_flat_actions(family, steps, deterministic=False, rng=replayed_rng, skill=SKILL)
    np.testing.assert_allclose(np.add(actions, starts), expected, atol=1e-4)


@pytest.mark.parametrize(("case", "setting"), [("history", "history=3"), ("recurrent", "network.recurrent=true")])
def test_godot_export_rejects_a_family_with_memory(case, setting, tmp_path):
    with pytest.raises(manyways.InputError, match=f"requires history=1 .* this family has .*{setting}"):
        manyways.export(make_family(case), tmp_path / "bot.onnx", format="godot")
