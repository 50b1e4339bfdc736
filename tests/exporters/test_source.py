import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from untrained_families import (
    CASES,
    add_feature_map,
    add_skill_calibration,
    compute_flat_actions,
    make_family,
    sample_steps,
)

import manyways
from manyways.exporters import loop_lowering, source_exporter
from manyways.exporters.loop_program import Loop, View, allocate_workspace

STRICT_FLAGS = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
SANITIZER_FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
AWKWARD_NAME = 'a"); /* ??/ */ \\u0022 {{ 1 }} %s \u00e9\U0001f3ce1'
CALIBRATED_CASES = ("sac", "recurrent")
# Each driver reads rows of inputs, and writes the action of each function. Memory persists between rows.
C_DRIVER = """
#include <stdio.h>
#include "bot.h"
DECLARATIONS
int main(void) {
    FILE *in = fopen("in.bin", "rb"), *out = fopen("out.bin", "wb");
    for (int row = 0; row < 1000; row++) { STATEMENTS }
    return fclose(in) || fclose(out);
}
"""
CSHARP_DRIVER = """
using System.IO;
class Driver { static void Main() {
    var bot = new Bot();
    DECLARATIONS
    using (var input = new BinaryReader(File.OpenRead("in.bin")))
    using (var output = new BinaryWriter(File.Create("out.bin")))
    for (int row = 0; row < 1000; row++) { STATEMENTS }
} }
"""
# The first row runs the static constructor, which allocates the weights.
CSHARP_CALL = """{{
    long allocated = System.GC.GetAllocatedBytesForCurrentThread();
    bot.{}({});
    if (row > 0 && System.GC.GetAllocatedBytesForCurrentThread() != allocated) throw new IOException("allocated");
}}"""


def report_missing(requirement):
    (pytest.fail if os.environ.get("MANYWAYS_CI") else pytest.skip)(f"requires {requirement}")


def require_tools(*names):
    if not all(map(shutil.which, names)):
        report_missing(" and ".join(names))


def read_documented_sample(language):
    text = (Path(__file__).parents[2] / "docs/export.md").read_text(encoding="utf-8")
    (sample,) = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    return sample


def run_program(language, source, directory, optimization_flag="-O0"):
    """Compile `source` with the exported file in `directory`, run it, and return its output."""
    if language == "c":
        require_tools("gcc")
        (directory / "main.c").write_text(source)
        commands = [
            ["gcc", optimization_flag, *STRICT_FLAGS, *SANITIZER_FLAGS, "main.c", "-o", "main", "-lm"],
            ["./main"],
        ]
    else:
        require_tools("mcs", "mono")
        (directory / "main.cs").write_text(source)
        commands = [["mcs", "-warnaserror", "main.cs", "bot.cs"], ["mono", "main.exe"]]
    for command in commands:
        result = subprocess.run(command, cwd=directory, capture_output=True, encoding="utf-8", timeout=120)
        assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def export_source(family, language, directory, **arguments):
    return manyways.export(family, directory / ("bot.h" if language == "c" else "bot.cs"), format=language, **arguments)


def build_driver(language, input_names, has_memory):
    policy_inputs = [name for name in input_names if name not in ("skill", "noise")]
    functions = {"act": ["noise"], "act_greedy": []}
    functions |= {"act_with_skill": ["skill[0]", "noise"]} if "skill" in input_names else {}
    arrays = {name: name for name in (*policy_inputs, "noise", "action")}
    arrays |= {f"{name}_memory": "memory" for name in functions if has_memory}
    calls = {
        name: ", ".join([*policy_inputs, *[f"{name}_memory"] * has_memory, *arguments, "action"])
        for name, arguments in functions.items()
    }
    if language == "c":
        types = {"mask": "unsigned char"}
        declarations = [f"{types.get(name, 'float')} {name}[BOT_{kind.upper()}_SIZE];" for name, kind in arrays.items()]
        declarations.append("float skill[1];")
        statements = [f"if (!fread({name}, sizeof {name}, 1, in)) return 1;" for name in input_names]
        write = "fwrite(action, sizeof action, 1, out);"
        statements += [f"bot_{name}({arguments}); {write}" for name, arguments in calls.items()]
    else:
        types = {"mask": "bool"}
        declarations = [
            f"var {name} = new {types.get(name, 'float')}[Bot.{kind.title()}Size];" for name, kind in arrays.items()
        ]
        declarations += ["var skill = new float[1];"] if "skill" in input_names else []
        readers = {"mask": "ReadBoolean"}
        statements = [
            f"for (int i = 0; i < {name}.Length; i++) {name}[i] = input.{readers.get(name, 'ReadSingle')}();"
            for name in input_names
        ]
        write = "foreach (float value in action) output.Write(value);"
        for name, arguments in calls.items():
            statements += [CSHARP_CALL.format(name.title().replace("_", ""), arguments), write]
    template = C_DRIVER if language == "c" else CSHARP_DRIVER
    return template.replace("DECLARATIONS", "\n".join(declarations)).replace("STATEMENTS", "\n".join(statements))


@pytest.fixture
def without_self_check(monkeypatch):
    monkeypatch.setattr(source_exporter, "_verify_source", lambda *arguments: None)


@pytest.fixture(scope="module", params=CASES)
def reference(request):
    """A family, 1,000 rows of inputs, and the actions of `act`: sampled, greedy and, if calibrated, with a skill."""
    family = make_family(request.param)
    steps = sample_steps(family, 1000)
    noise = np.random.default_rng(1).random((len(steps), family.policy.noise_size), np.float32)
    columns = {
        "obs": np.float32([spaces.flatten(family.policy.spec.obs.space, step.obs) for step in steps]),
        "latent": np.float32([step.latent for step in steps]),
        "context": np.float32([list(step.context.values()) for step in steps]),
        "mask": np.uint8([() if step.mask is None else step.mask for step in steps]),
        "noise": noise,
    }
    expected = [compute_flat_actions(family, steps, deterministic=deterministic) for deterministic in (False, True)]
    if request.param in CALIBRATED_CASES:
        columns["skill"] = np.random.default_rng(2).random((len(steps), 1), np.float32)
        add_skill_calibration(family)
        expected.append(compute_flat_actions(family, steps, deterministic=False, skill=columns["skill"][:, 0]))
    return family, {name: values for name, values in columns.items() if values.size}, np.stack(expected, 1)


@pytest.mark.usefixtures("without_self_check")
@pytest.mark.parametrize("language", ["c", "csharp"])
def test_compiled_source_has_the_actions_of_act(reference, language, tmp_path):
    family, columns, expected = reference
    has_memory = family.policy.spec.memory_size > 0
    # With a memory, all rows have one latent, which can therefore be embedded.
    export_source(family, language, tmp_path, member=columns["latent"][0] if has_memory else None)
    columns = {name: values for name, values in columns.items() if name != "latent" or not has_memory}
    np.hstack([values.view(np.uint8) for values in columns.values()]).tofile(tmp_path / "in.bin")
    # Optimizing takes longer than it saves, except for a large image.
    optimization_flag = "-O1" if family.policy.spec.obs.size > 1000 else "-O0"
    run_program(language, build_driver(language, list(columns), has_memory), tmp_path, optimization_flag)
    actual = np.fromfile(tmp_path / "out.bin", np.float32).reshape(expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def named_family():
    family = add_feature_map(make_family("modulated"), ["speed", AWKWARD_NAME], is_named=True)
    add_skill_calibration(family)
    family.add("m1", [0.5, 0])
    family.add(AWKWARD_NAME, [0, -0.25])
    return family


LOOKUP_PROGRAMS = {
    "c": """
        #include <stdio.h>
        #include "bot.h"
        int main(void) {
            printf("%s\\n%g\\n", bot_member_names[1], bot_find_member(bot_member_names[1])[1]);
            printf("%.2f\\n", bot_find_latent(bot_feature_names[1], 12.4f)[1]);
            printf("%d\\n", !bot_find_member("m") + !bot_find_latent("sped", 10) + !bot_find_latent("speed", 15.1f));
            return 0;
        }""",
    "csharp": """
        using System;
        using System.Globalization;
        class Program {
            static int CountError(Action call) { try { call(); return 0; } catch (ArgumentException) { return 1; } }
            static void Main() {
                System.Threading.Thread.CurrentThread.CurrentCulture = CultureInfo.InvariantCulture;
                Console.OutputEncoding = new System.Text.UTF8Encoding(false);
                Console.WriteLine("{0}\\n{1}", Bot.MemberNames[1], Bot.FindMember(Bot.MemberNames[1])[1]);
                Console.WriteLine("{0:F2}", Bot.FindLatent(Bot.FeatureNames[1], 12.4f)[1]);
                Console.WriteLine(CountError(() => Bot.FindMember("m")) + CountError(() => Bot.FindLatent("sped", 10))
                    + CountError(() => Bot.FindLatent("speed", 15.1f)));
            }
        }""",
}


@pytest.mark.usefixtures("without_self_check")
@pytest.mark.parametrize("language", ["c", "csharp"])
def test_members_and_targets_are_found_by_their_exact_names(named_family, language, tmp_path):
    export_source(named_family, language, tmp_path)
    output = run_program(language, LOOKUP_PROGRAMS[language], tmp_path)
    # The nearest tabulated target is 12.5 = 10 + 5 * 0.5, and all three invalid requests fail.
    assert output.splitlines() == [AWKWARD_NAME, "-0.25", "0.50", "3"]


@pytest.mark.parametrize("language", ["c", "csharp"])
def test_the_documented_sample_prints_an_action(named_family, language, tmp_path):
    require_tools("gcc" if language == "c" else "mcs")
    export_source(named_family, language, tmp_path)
    sample = read_documented_sample(language)
    sampled, weaker, greedy = map(float, run_program(language, sample, tmp_path).replace(",", ".").split())
    latent = named_family.find_latent({"speed": 12.5})
    assert -1 <= sampled <= 1
    assert -1 <= weaker <= 1
    assert weaker != sampled
    assert greedy == pytest.approx(named_family.act(np.zeros(3), latent, deterministic=True)[0], abs=1e-5)


def test_a_fixed_skill_applies_to_the_sampled_action(named_family, tmp_path):
    export_source(named_family, "c", tmp_path, member="m1", skill=0.25)
    noise = np.random.default_rng(0).random(named_family.policy.noise_size, np.float32)
    program = f"""
        #include <stdio.h>
        #include "bot.h"
        int main(void) {{
            float obs[BOT_OBS_SIZE] = {{0}}, noise[] = {{{", ".join(map(str, noise))}}}, action[BOT_ACTION_SIZE];
            bot_act(obs, noise, action);
            printf("%f", action[0]);
            return 0;
        }}"""
    expected = named_family.act(np.zeros(3), "m1", skill=0.25, rng=np.random.default_rng(0))[0]
    assert float(run_program("c", program, tmp_path)) == pytest.approx(expected, abs=1e-5)


def test_the_documented_javascript_sample_prints_the_action_of_act(named_family, tmp_path):
    require_tools("node")
    if subprocess.run(["node", "-e", "require.resolve('onnxruntime-web')"], capture_output=True).returncode:
        report_missing("the npm package onnxruntime-web on NODE_PATH")
    manyways.export(named_family, tmp_path / "bot.onnx", skill="input")
    (tmp_path / "main.js").write_text(read_documented_sample("javascript"))
    output = subprocess.check_output(["node", "main.js"], cwd=tmp_path, text=True, timeout=120)
    sampled, greedy = map(float, output.split())
    assert -1 <= sampled <= 1
    assert greedy == pytest.approx(named_family.act(np.zeros(3), "m1", deterministic=True)[0], abs=1e-5)


@pytest.mark.parametrize("language", ["c", "csharp"])
def test_export_writes_nothing_if_the_compiled_source_differs(language, tmp_path, monkeypatch):
    require_tools("gcc" if language == "c" else "mcs")
    monkeypatch.setitem(loop_lowering._ELEMENTWISE_EXPRESSIONS, "Add", "{1} - {2}")
    with pytest.raises(RuntimeError, match="differs from the policy's"):
        export_source(make_family("modulated"), language, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_export_warns_if_no_compiler_can_verify_the_source(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.warns(UserWarning, match="not verified, which requires a C compiler"):
        path = manyways.export(make_family("modulated"), tmp_path / "my-bot.h")
    assert (
        "void my_bot_act(const float *obs, const float *latent, const float *noise, float *action)" in path.read_text()
    )


def test_export_does_not_overwrite_an_unrelated_header(tmp_path):
    (tmp_path / "bot.h").write_text("int health;")
    with pytest.raises(manyways.InputError, match=r"bot\.h"):
        manyways.export(make_family("modulated"), tmp_path / "bot.h")
    assert (tmp_path / "bot.h").read_text() == "int health;"


def test_the_workspace_reuses_a_temporary_after_its_last_read():
    first, second, third = View.create([8]), View.create([4]), View.create([6])
    loops = [Loop("", (8,), (first,)), Loop("", (4,), (second, first)), Loop("", (6,), (third, second))]
    assert allocate_workspace(loops) == ({first.buffer: 0, second.buffer: 8, third.buffer: 0}, 12)
