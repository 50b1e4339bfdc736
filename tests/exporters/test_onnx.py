import json
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from untrained_families import add_feature_map, add_skill_calibration, compute_flat_actions, make_family, sample_steps

import manyways
from manyways.evaluation.verdict import build_verdict
from manyways.exporters.jaxpr_translator import _ELEMENTWISE_OP_TYPES


@pytest.mark.parametrize("has_fixed_latent", [False, True])
@pytest.mark.parametrize("case", ["masked", "narrow", "sac", "nested", "modulated"])
def test_exported_actions_match_the_family(case, has_fixed_latent, tmp_path):
    family = make_family(case)
    policy_spec = family.policy.spec
    latent = family.sample(1, 0)[0]
    session = onnxruntime.InferenceSession(
        manyways.export(family, tmp_path / "a.onnx", member=latent if has_fixed_latent else None)
    )
    metadata = json.loads((tmp_path / "a.json").read_text())
    assert list(metadata["inputs"]) == [model_input.name for model_input in session.get_inputs()]
    assert ("latent" in metadata["inputs"]) != has_fixed_latent
    policy_spec.obs.space.seed(0)
    for seed in range(10):
        obs = policy_spec.obs.space.sample()
        context = dict.fromkeys(policy_spec.context_names, 18.0)
        mask = (np.arange(sum(policy_spec.actions.choices)) + seed) % 2 > 0 if policy_spec.masked else None
        feed = {
            "obs": spaces.flatten(policy_spec.obs.space, obs).astype(np.float32),
            "latent": latent,
            "noise": np.random.default_rng(seed).random(family.policy.noise_size, np.float32),
            "context": np.float32(list(context.values())),
            "mask": mask,
        }
        outputs = session.run(["action", "greedy_action"], {name: feed[name][None] for name in metadata["inputs"]})
        for exported, greedy in zip(outputs, (False, True), strict=True):
            rng = np.random.default_rng(seed)
            action = family.act(obs, latent, context=context, mask=mask, deterministic=greedy, rng=rng)
            expected = np.hstack([action[part["key"]] for part in metadata["action"]]) if case == "nested" else action
            np.testing.assert_allclose(exported[0], expected, atol=1e-4)
            assert case == "nested" or policy_spec.actions.space.contains(exported[0])


def test_a_recurrent_export_with_a_skill_input_follows_an_agent(tmp_path):
    family = add_skill_calibration(make_family("recurrent"))
    session = onnxruntime.InferenceSession(manyways.export(family, tmp_path / "a.onnx", skill="input"))
    steps = sample_steps(family, 20)
    skills = np.linspace(0, 1, len(steps))
    rng = np.random.default_rng(1)
    memory = family.init_memory(1)
    actions = []
    for step, skill in zip(steps, skills, strict=True):
        noise = rng.random(family.policy.noise_size, np.float32)
        feed = {"obs": step.obs, "latent": step.latent, "noise": noise, "skill": np.float32([skill]), "mask": step.mask}
        feed = {name: values[None] for name, values in feed.items()} | {"memory": memory}
        action, memory = session.run(["action", "next_memory"], feed)
        actions.append(action[0])
    expected = compute_flat_actions(family, steps, deterministic=False, skill=skills)
    np.testing.assert_allclose(actions, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("skill", "message"),
    [(0.5, "manyways calibrate"), ("input", "manyways calibrate"), ("easy", "or 'input'"), (50, "from 0")],
)
def test_export_rejects_an_invalid_or_uncalibrated_skill(skill, message, tmp_path):
    with pytest.raises(manyways.InputError, match=message):
        manyways.export(make_family("modulated"), tmp_path / "a.onnx", skill=skill)


def test_an_exported_member_achieves_its_mean_return_on_gymnasium(cartpole_run, tmp_path):
    name, member = next(iter(manyways.load(cartpole_run).members.items()))
    session = onnxruntime.InferenceSession(manyways.export(cartpole_run, tmp_path / "bot.onnx", member=name))
    env = gymnasium.make("CartPole-v1", max_episode_steps=200)
    rng = np.random.default_rng(0)
    steps = 0
    for seed in range(20):
        obs, _ = env.reset(seed=seed)
        done = False
        while not done:
            (action,) = session.run(["action"], {"obs": obs[None], "noise": rng.random((1, 2), np.float32)})
            obs, _, terminated, truncated, _ = env.step(action[0])
            steps += 1
            done = terminated or truncated
    assert steps / 20 == pytest.approx(member.mean_return, abs=12)


def test_export_does_not_overwrite_an_unrelated_json_file(tmp_path):
    (tmp_path / "package.json").write_text("{}")
    with pytest.raises(manyways.InputError, match=r"package\.json"):
        manyways.export(make_family("narrow"), tmp_path / "package.onnx")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("package.json", "{}")]


def test_export_writes_nothing_if_verification_fails(tmp_path, monkeypatch):
    monkeypatch.setitem(_ELEMENTWISE_OP_TYPES, "tanh", "Sigmoid")
    with pytest.raises(RuntimeError, match="nothing was written"):
        manyways.export(make_family("narrow"), tmp_path / "a.onnx")
    assert list(tmp_path.iterdir()) == []


def test_export_does_not_overwrite_an_unrelated_model(tmp_path):
    (tmp_path / "detector.onnx").write_bytes(b"\x08\x08\x12\x07pytorch, not manyways")
    with pytest.raises(manyways.InputError, match=r"detector\.onnx"):
        manyways.export(make_family("narrow"), tmp_path / "detector.onnx")
    assert [file.name for file in tmp_path.iterdir()] == ["detector.onnx"]


def test_a_failed_write_of_the_metadata_leaves_both_earlier_files(tmp_path, monkeypatch):
    family = make_family("narrow")
    manyways.export(family, tmp_path / "a.onnx")
    contents = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    write_bytes = Path.write_bytes

    def write_unless_json(path, content):
        if path.suffix == ".json":
            raise OSError("No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_unless_json)
    with pytest.raises(OSError, match="No space"):
        manyways.export(family, tmp_path / "a.onnx", member=family.sample(1, 0)[0])
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == contents


@pytest.mark.parametrize(
    ("name", "format_name", "message"),
    [
        ("a.txt", None, r"must end in \.onnx or \.h or \.cs"),
        ("a.onnx", "c", r"must end in \.h with format='c'"),
        ("a.onnx", "unty", "Did you mean 'unity'"),
        ("3d.h", None, "must start with a letter"),
        ("act.cs", None, "'Act' is reserved"),
    ],
)
def test_export_rejects_an_invalid_path_or_format(name, format_name, message, tmp_path):
    with pytest.raises(manyways.InputError, match=message):
        manyways.export(make_family("narrow"), tmp_path / name, format=format_name)


@pytest.fixture(scope="module")
def targeted_export(tmp_path_factory):
    family = add_feature_map(make_family("modulated"), ["speed", "side"], is_named=True)
    family.add("[\u00e9 1, 2]", [0.5, 0])
    path = manyways.export(family, tmp_path_factory.mktemp("export") / "a.onnx").with_suffix(".json")
    return family, path, json.loads(path.read_text())


def test_the_metadata_has_the_verdict_and_the_ranges(targeted_export):
    family, _, metadata = targeted_export
    assert metadata["verdict"] == json.loads(json.dumps(build_verdict(family).as_json()))
    assert metadata["feature_ranges"] == {"speed": [5, 15], "side": [5, 15]}


def test_a_table_row_has_its_target_by_the_documented_basis(targeted_export):
    feature_map = targeted_export[2]["feature_map"]
    row = feature_map["tables"]["side"][3]
    latent = np.array(row["latent"])
    half_axes = np.maximum([*latent, *-latent], 0)
    basis = [max(value - knot / 6, 0) for value in half_axes for knot in range(6)]
    basis += [half_axes[i] * half_axes[j] for i in range(4) for j in range(i + 1, 4) if j != i + 2]
    features = feature_map["anchor_features"] + np.array(basis) @ feature_map["feature_coefficients"]
    assert row["target"] == 6.5
    assert features[1] == pytest.approx(6.5, abs=0.05)


def test_a_search_reads_the_metadata_of_a_ball(targeted_export):
    search = manyways.Search(targeted_export[1], budget=3, among="members")
    np.testing.assert_array_equal(search.ask(), [0.5, 0])


def test_unnamed_features_have_ranges_but_no_tables(tmp_path):
    family = add_feature_map(make_family("modulated"), [f"obs[{index}]" for index in range(256)], is_named=False)
    path = manyways.export(family, tmp_path / "a.onnx").with_suffix(".json")
    metadata = json.loads(path.read_text())
    assert len(metadata["feature_ranges"]) == 256
    assert metadata["feature_map"]["tables"] == {}
    assert path.stat().st_size < 100_000
