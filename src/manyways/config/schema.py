"""A run's complete settings, and their serialization."""

from collections.abc import Container, Iterable, Mapping
from typing import Any, Literal, Self

import tomli_w
from pydantic import Field, FieldSerializationInfo, field_serializer, field_validator, model_validator

from manyways.config.cloning import CloningSettings
from manyways.config.code_references import is_code_reference
from manyways.config.self_play import SelfPlaySettings
from manyways.core.config_base import Count, Settings
from manyways.core.errors import make_unknown_name_error
from manyways.core.literals import encode_literals
from manyways.core.method import Method
from manyways.learners.ppo import PPOSettings
from manyways.learners.registry import LEARNERS
from manyways.learners.sac import SACSettings
from manyways.methods.adap_with_floor import AdapWithFloor
from manyways.methods.diayn import Diayn, DiaynStar
from manyways.methods.domino import Domino
from manyways.methods.duplex import Duplex
from manyways.methods.preference import Preference
from manyways.methods.smerl import Smerl
from manyways.policy.frame_stack import MAX_HISTORY
from manyways.policy.network import NetworkSettings

GODOT_ENV_NAME = "godot"
METHODS = {
    "adap": "Latents that act differently, along axes that training finds (the default)",
    "preference": "An axis for each of your features, on which you request values (the default with features)",
    "duplex": "A few members that differ in your features, across contexts",
    "domino": "Baseline: repulsion between members, with Lagrange multipliers",
    "smerl": "Baseline: DIAYN's reward, only in episodes that meet the floor",
    "diayn": "Baseline: a reward for states that identify the member",
    "diayn-star": "Baseline: DIAYN with a sphere of latents",
    "plain": "The control: the same network with no diversity term",
}
METHOD_TABLES = tuple(name.replace("-", "_") for name in METHODS)
# TOML has no null. Files and arguments write these values for "unset", and `Config` holds None.
_UNSET_VALUES: dict[str, int | float | str] = {
    "steps": 0,
    "minutes": 0.0,
    "quality": 0.0,
    "members": 0,
    "max_steps": 0,
    "workers": 0,
    "identification_episodes": 0,
    "start_from": "",
    "teacher": "",
    "agents": "",
    "others": "",
}


class InputFile(Settings):
    """A file that a run was trained with."""

    path: str  # absolute
    sha256: str


class Config(Settings):
    format: Literal[1] = 1
    env: str
    method: str = "adap"
    learner: Literal["ppo", "sac"] = "ppo"
    steps: Count | None = Field(1_000_000, ge=0, le=10**13)  # None: only `minutes` limits training
    minutes: float | None = Field(None, ge=0)  # None: only `steps` limits training
    seed: int = Field(0, ge=0, lt=2**63)
    quality: float | None = Field(0.9, ge=0, le=1)  # the floor; None: no floor
    members: int | None = Field(None, ge=0, le=256)  # None: the method's default
    offer: int = Field(6, ge=0, le=256)  # number of members to select when training ends
    identification_episodes: int | None = Field(None, ge=0, le=10**6)  # per candidate in selection; None: automatic
    max_steps: Count | None = Field(None, ge=0, lt=2**31)  # None: the environment's own time limit
    history: int = Field(1, ge=1, le=MAX_HISTORY)  # number of stacked observations
    start_from: str | None = None  # the run to warm-start from
    teacher: str | None = None  # the policy or the demonstrations file that a new run imitates first
    workers: int | None = Field(None, ge=0, le=1024)  # processes for a Python environment; None: automatic
    worker_timeout_seconds: float = Field(600, gt=0)  # for one reply of an environment worker
    devices: int = Field(1, ge=1, le=1024)  # env instances and minibatches are sharded over them
    checkpoint_seconds: float = Field(60, ge=0)
    report: bool = True
    clips: bool = True
    tensorboard: bool = False
    features: tuple[int | str, ...] = ()
    # Whether the default features include the mean of |entry|. The field's default is for stored configs.
    observation_magnitudes: bool = False
    ignore_keys: tuple[str, ...] = ()  # keys of a Dict observation that the policy does not observe
    critic_only_keys: tuple[str, ...] = ()  # keys of a Dict observation that only the critics observe
    context: dict[str, tuple[float, float]] = Field(default_factory=dict)
    randomize: dict[str, tuple[float, float]] = Field(default_factory=dict)
    critic_observes_randomized: bool = False  # true in a new run with `randomize`; the default is for stored configs
    setters: dict[str, str] = Field(default_factory=dict)  # for contexts that are not plain attributes
    rewards: Literal["auto", "individual", "shared", "zero-sum"] = "auto"
    agents: str | None = None
    others: str | None = None
    others_skill: float = Field(1.0, ge=0, le=1)  # of the family that `others` names
    # With `agents`, a JAX environment keeps its declared features. The field's default is for stored configs.
    keep_env_features: bool = False
    teams: dict[str, str] = Field(default_factory=dict)  # the agent pattern of each team; `agents` is this team's
    env_args: dict[str, Any] = Field(default_factory=dict)
    input_files: dict[str, InputFile] = Field(default_factory=dict)  # by the path in the other settings
    self_play: SelfPlaySettings = SelfPlaySettings()
    cloning: CloningSettings = CloningSettings()
    network: NetworkSettings = NetworkSettings()
    ppo: PPOSettings = PPOSettings()
    sac: SACSettings = SACSettings()
    adap: AdapWithFloor = AdapWithFloor()
    preference: Preference = Preference()
    duplex: Duplex = Duplex()
    domino: Domino = Domino()
    smerl: Smerl = Smerl()
    diayn: Diayn = Diayn()
    diayn_star: DiaynStar = DiaynStar()
    method_args: dict[str, Any] = Field(default_factory=dict)  # for a user's own method

    @field_validator(*_UNSET_VALUES)
    @classmethod
    def _parse_unset_value(cls, value: float | str | None) -> float | str | None:
        return value or None

    @field_serializer(*_UNSET_VALUES)
    def _serialize_unset_value(self, value: float | str | None, info: FieldSerializationInfo) -> int | float | str:
        return _UNSET_VALUES[info.field_name] if value is None else value

    @field_validator("context", "randomize", mode="before")
    @classmethod
    def _convert_constants_to_ranges(cls, ranges: object) -> object:
        if not isinstance(ranges, Mapping):
            return ranges
        return {name: (value, value) if isinstance(value, int | float) else value for name, value in ranges.items()}

    @field_validator("features", "ignore_keys", "critic_only_keys", mode="before")
    @classmethod
    def _wrap_single_item(cls, items: object) -> object:
        return (items,) if isinstance(items, int | str) else items

    @field_validator("env_args", mode="before")
    @classmethod
    def _encode_literals(cls, arguments: object) -> object:
        return encode_literals(arguments) if isinstance(arguments, Mapping) else arguments

    @field_validator("env_args", "method_args")
    @classmethod
    def _check_serializable(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            tomli_w.dumps(arguments)
        except TypeError as error:
            raise ValueError(f"{error}. Use numbers, strings, lists and tables, or pass a function instead") from None
        return arguments

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.steps is None and self.minutes is None:
            raise ValueError("Set steps or minutes: with both at 0, training would never end")
        if self.network.recurrent and self.learner == "sac":
            raise ValueError("network.recurrent=true requires learner=ppo; got learner=sac. With SAC, use `history`")
        if self.members == 1:
            raise ValueError("A finite family needs at least 2 members; got members=1")
        for name, (low, high) in (self.context | self.randomize).items():
            if low > high:
                raise ValueError(f"The range of {name!r} is {low} to {high}; put the low end first")
            if name in self.context and name in self.randomize:
                raise ValueError(f"{name!r} is in both context and randomize; the policy either observes it or not")
        return self

    @property
    def learner_settings(self) -> PPOSettings | SACSettings:
        return getattr(self, self.learner)

    @property
    def method_table(self) -> str:
        """The key of the table that holds the method's arguments."""
        return self.method.replace("-", "_") if self.method in METHODS else "method_args"

    def get_built_in_method(self) -> Method:
        if self.method not in METHODS:
            raise make_unknown_name_error("method", self.method, METHODS)
        if self.method == "adap":
            return self.adap.select_implementation()
        return Method() if self.method == "plain" else getattr(self, self.method_table)

    def get_code_reference(self, key: str) -> str | None:
        """Return the value of `key` if it names user code."""
        value = self.features[0] if key == "features" and self.features else getattr(self, key)
        return value if is_code_reference(value) else None

    def get_code_flags(
        self, keys: Iterable[str], loaded_setters: Container[str] = (), include_executable: bool = True
    ) -> list[str]:
        """Return the arguments that name the user code in `keys`, each setter not yet loaded, and a game's program."""
        flags = []
        for key in keys:
            if reference := self.get_code_reference(key):
                flags += [f"--{key}", reference]
        for key in ("context", "randomize"):
            for name, (low, high) in getattr(self, key).items():
                if name in self.setters and name not in loaded_setters:
                    flags += [f"--{key}", f"{name}={low!r}:{high!r}@{self.setters[name]}"]
        if include_executable and self.env == GODOT_ENV_NAME and self.env_args.get("executable"):
            flags += ["--env-arg", f"executable={self.env_args['executable']}"]
        return flags

    def as_dict(self) -> dict[str, Any]:
        """Return JSON-compatible data, without the tables of the learners and methods that the run does not use."""
        unused_keys = {*LEARNERS, *METHOD_TABLES} - {self.learner, self.method_table}
        unused_keys |= {key for key in ("input_files", "teams", "observation_magnitudes") if not getattr(self, key)}
        if self.agents is None:
            unused_keys.add("keep_env_features")
        if self.teacher is None:
            unused_keys |= {"teacher", "cloning"}
        if self.others_skill == 1:
            unused_keys.add("others_skill")
        return self.model_dump(mode="json", exclude=unused_keys)

    def as_toml(self) -> str:
        return tomli_w.dumps(self.as_dict(), multiline_strings=True)
