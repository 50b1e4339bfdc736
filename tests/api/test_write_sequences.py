"""Random sequences of commands and Python calls on one run lose no named member, newer weight or foreign file."""

import itertools
import random
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
from probes import SMALL_PPO, TwoOptimaBandit
from typer.testing import CliRunner

import manyways
from manyways import InputError
from manyways.cli import app
from manyways.training import loop

STEPS_PER_ITERATION = 320
# It takes the lock and adds a member on the first line of input, and saves on the second.
SECOND_PROCESS_SOURCE = """
import sys, manyways
for line in sys.stdin:
    with manyways.edit_run(sys.argv[1]) as family:
        family.add(line.strip(), family.sample(1, seed=0)[0])
        print("locked", flush=True)
        sys.stdin.readline()
    print("saved", flush=True)
"""


class RunModel:
    """A run, the objects that were loaded from it at different times, and what it must still contain."""

    def __init__(self, root, second_process, seed):
        self.root = root
        self.run = root / "run"
        self.second_process = second_process
        self.rng = random.Random(seed)
        self.new_names = (f"name {number}" for number in itertools.count())
        self.outcomes = Counter()
        family = manyways.train(TwoOptimaBandit(), steps=3200, out=self.run, settings=SMALL_PPO, progress=False)
        self.objects = [family]
        self.named_latents = {}
        self.steps = family.summary["steps"]
        self.digest = family.compute_digest()
        self.archived_names = {}  # by the digest of the weights that they named
        foreign_paths = [root / "notes.txt", self.run / "notes.txt", self.run / "family-3200.safetensors"]
        self.foreign_files = dict.fromkeys(foreign_paths, b"foreign")
        for path, content in self.foreign_files.items():
            path.write_bytes(content)
        other = manyways.Family(family.policy, family.config)
        other.add("only here", family.anchor)
        other_path = other.save(root / "other.safetensors")
        self.foreign_files[other_path] = other_path.read_bytes()

    def check_invariants(self):
        family = manyways.load(self.run)
        assert get_named_latents(family) == self.named_latents
        assert (family.summary["steps"], family.compute_digest()) == (self.steps, self.digest)
        assert {path: path.read_bytes() for path in self.foreign_files} == self.foreign_files

    def check_archives(self):
        archives = [manyways.load(path) for path in self.run.glob("family-*") if path not in self.foreign_files]
        archived_names = {family.compute_digest(): get_named_latents(family) for family in archives}
        assert self.archived_names.items() <= archived_names.items()

    def load_object(self):
        self.objects.append(manyways.load(self.run))

    def add_and_save_object(self):
        family = self.rng.choice(self.objects[-3:])
        name = next(self.new_names)
        latent = family.add(name, family.sample(1, self.rng.randrange(2**32))[0]).latent.tolist()
        try:
            family.save(self.rng.choice([None, self.run]), overwrite=self.rng.random() < 0.5)
        except InputError:
            family.remove(name)
            self.outcomes["refused save"] += 1
        else:
            self.named_latents[name] = latent
            self.outcomes["save"] += 1

    def save_object_elsewhere(self):
        targets = [*self.foreign_files, self.run / "checkpoint.safetensors", self.root / "backup.safetensors"]
        with suppress(InputError):
            self.rng.choice(self.objects).save(self.rng.choice(targets))

    def write_report_elsewhere(self):
        assert run_cli("report", self.run, "--out", self.rng.choice(list(self.foreign_files))) == 2

    def rename_member(self):
        members = manyways.load(self.run).members
        name, new_name = self.rng.choice([*members, "missing"]), next(self.new_names)
        if run_cli("name", self.run, name, new_name) == 0:
            self.named_latents.pop(name, None)
            self.named_latents[new_name] = members[name].latent.tolist()
            self.outcomes["rename"] += 1

    def remove_member(self):
        name = self.rng.choice([*self.named_latents, "missing"])
        if run_cli("remove", self.run, name) == 0:
            del self.named_latents[name]
            self.outcomes["remove"] += 1

    def select_members(self):
        self.outcomes["select"] += run_cli("select", self.run, "--env", "probes:TwoOptimaBandit") == 0

    def edit_in_second_process(self):
        name = next(self.new_names)
        assert self.send_line(name) == "locked"
        for operation in (self.load_object, self.add_and_save_object, self.rename_member, self.remove_member):
            operation()
        assert self.send_line("") == "saved"
        self.named_latents[name] = manyways.load(self.run).sample(1, seed=0)[0].tolist()

    def extend_run(self, stop_signal):
        def write_and_send_signal(update):
            self.load_object()
            self.add_and_save_object()
            if self.named_latents:
                self.archived_names.setdefault(earlier_digest, dict(self.named_latents))
            self.steps, self.digest = update.metrics["steps"], update.family.compute_digest()
            if stop_signal:
                signal.raise_signal(stop_signal)

        earlier_digest = self.digest
        steps = self.steps + 2 * STEPS_PER_ITERATION
        with suppress(KeyboardInterrupt):
            manyways.resume(
                self.run, steps=steps, env=TwoOptimaBandit(), progress=False, callback=write_and_send_signal
            )
        assert self.digest != earlier_digest

    def send_line(self, line):
        print(line, file=self.second_process.stdin, flush=True)
        return self.second_process.stdout.readline().strip()


def get_named_latents(family):
    return {name: member.latent.tolist() for name, member in family.members.items() if member.kept}


def run_cli(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False).exit_code


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_sequence_of_writes_loses_a_named_member_newer_weights_or_a_foreign_file(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "LOG_INTERVAL_SECONDS", 0)
    command = [sys.executable, "-c", SECOND_PROCESS_SOURCE, tmp_path / "run"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as second_process:
        model = RunModel(tmp_path, second_process, seed=0)
        stop_signals = [None, signal.SIGINT, signal.SIGTERM]
        operations = [
            *[model.load_object, model.add_and_save_object] * 20,
            *[model.save_object_elsewhere, model.rename_member, model.remove_member] * 12,
            *[model.edit_in_second_process, model.write_report_elsewhere] * 5,
            *[partial(model.extend_run, stop_signal) for stop_signal in stop_signals],
            model.select_members,
        ]
        model.rng.shuffle(operations)
        for operation in operations:
            operation()
            model.check_invariants()
    model.check_archives()
    assert model.archived_names
    assert set(+model.outcomes) == {"save", "refused save", "rename", "remove", "select"}
