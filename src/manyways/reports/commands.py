"""The commands and code that a page offers for copying. Paths and names are quoted, so they stay data."""

import shlex

from manyways.config.schema import Config
from manyways.policy.family import Family
from manyways.reports.report_data import Latent
from manyways.storage.run_directory import FAMILY_FILE_NAME


class CommandFormatter:
    def __init__(self, family: Family) -> None:
        self._family = family
        self._run = family.source_path or "RUN"
        # A stored run never imports user code, so a command that needs the environment names that code again.
        self._code_flags = Config.parse(family.config).get_code_flags(["env", "features", "others"])

    def format_target(self, feature_name: str, value_text: str) -> str:
        return self._format_command("target", [f"{feature_name}={value_text}"], self._code_flags)

    def format_report(self) -> str:
        """`--env` makes `report` record its episodes and clips again."""
        env_flags = [] if "--env" in self._code_flags else ["--env", self._family.config["env"]]
        return self._format_command("report", [], [*env_flags, *self._code_flags])

    def format_add_member(self, name: str, latent: Latent) -> str:
        """Return Python code that stores `latent` exactly: `str` of a float32 parses back to the same float32."""
        statement = f"family.add({name!r}, [{', '.join(map(str, latent))}])"
        if self._family.source_path is None:
            return f"{statement}\nfamily.save({FAMILY_FILE_NAME!r})"
        return f"import manyways\nwith manyways.edit_run({self._run!r}) as family:\n    {statement}"

    def _format_command(self, subcommand: str, arguments: list[str], flags: list[str]) -> str:
        arguments = [self._run, *arguments]
        if any(argument.startswith("-") for argument in arguments):
            return shlex.join(["manyways", subcommand, *flags, "--", *arguments])
        return shlex.join(["manyways", subcommand, *arguments, *flags])
