"""The JSON headers of the array files. Their field names are the file format: changing one needs a migration."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, with_config
from typing_extensions import TypedDict  # pydantic rejects typing.TypedDict before Python 3.12

FileKind = Literal["family", "checkpoint", "record", "search", "config"]


@with_config(ConfigDict(extra="allow"))
class StoredConfig(TypedDict, total=False):
    """The config that a family was trained with, as in config.toml. The learner's and method's tables follow."""

    format: int
    env: str
    method: str
    learner: str
    steps: int
    minutes: float
    seed: int
    quality: float
    members: int
    offer: int
    identification_episodes: int
    max_steps: int
    history: int
    start_from: str
    workers: int
    devices: int
    checkpoint_seconds: float
    report: bool
    clips: bool
    tensorboard: bool
    features: list[int | str]
    context: dict[str, list[float]]
    randomize: dict[str, list[float]]
    setters: dict[str, str]
    rewards: str
    agents: str
    others: str
    others_skill: float
    teams: dict[str, str]
    env_args: dict[str, Any]
    self_play: dict[str, Any]
    network: dict[str, Any]


MemberStatus = Literal["confirmed", "similar", "undecided", "below_floor", "other_env", "unmeasured"]


class Candidate(TypedDict):
    """A latent that member selection measured. The results are those of a `Member`."""

    latent: list[float]
    mean_return: float | None
    margin: float | None
    quality: float | None
    quality_margin: float | None
    episodes: int
    success_rate: float | None
    features: dict[str, float]
    traits: str
    status: MemberStatus
    reason: str  # why it was selected or dropped
    selected: bool


class SelectionSummary(TypedDict, total=False):
    """What member selection measured."""

    learned: bool  # whether the reference latent clearly beats a random policy
    floor: float
    anchor_fell_behind: bool
    asked: int  # the requested number of members
    random_return: float
    anchor_return: float | None
    mean_return: float | None
    diversity: dict[str, int | float] | None
    candidates: list[Candidate]
    identification_episodes: int  # the number of episodes within which members can be identified
    identification_accuracy: float | None  # from that many episodes; None for fewer than two members
    selected_in: str | None  # the environment of the selection, if it is not the one of training
    reward_structure: str | None  # "shared", "individual" or "zero-sum"; None with one agent
    selection_episodes: int
    time_limited: bool  # a time limit reduced `selection_episodes`
    too_short: bool  # selection was skipped, because it would have taken longer than training
    selection_seconds: float


class CrossPlay(TypedDict):
    """The games among the members of a competitive game's family. Each list follows `latents`."""

    latents: list[list[float]]
    games: int  # for each ordered pair
    scores: list[list[float | None]]  # of the row against the column, with a draw as 1/2; None on the diagonal
    win_rates: list[float]  # against the random policy
    ratings: list[float] | None  # None if training measured no rating


class Fallback(TypedDict):
    """The earlier weights that a family has because training collapsed. Returns are means over evaluation episodes."""

    steps: int  # of training before those weights
    best_return: float
    final_return: float  # of the weights at the end of training


@with_config(ConfigDict(extra="allow"))
class TrainingSummary(SelectionSummary, total=False):
    """What training measured. The selection's keys are present once members have been selected."""

    steps: int
    seconds: float
    machine: str
    episode_length: float
    before: dict[str, dict[str, Any]]  # each member's results before a warm start
    win_rate: float  # against the random policy, in the last iterations of self-play
    rating: float  # Elo; the random policy has 0
    cross_play: CrossPlay
    fallback: Fallback


class StoredModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Header(StoredModel):
    kind: ClassVar[FileKind]


class StoredMember(StoredModel):
    latent: list[float]
    mean_return: float | None
    return_half_width: float | None
    quality: float | None
    quality_half_width: float | None
    episode_count: int
    features: dict[str, float]
    traits: str
    pinned: bool
    success_rate: float | None = None
    measured_in: str | None = None


class StoredFeatureMap(StoredModel):
    floor: float
    ranges: dict[str, tuple[float, float]]
    unmoved_features: list[str]
    anchor_features: list[float]
    feature_coefficients: list[list[float]]
    quality_coefficients: list[float]
    episode_std: list[float]
    step_std: list[float]
    episode_count: int
    episode_correlation: list[list[float]] | None = None


class StoredSkillCalibration(StoredModel):
    latents: list[list[float]]
    handicaps: list[list[float]]
    highest_qualities: list[float]
    lowest_qualities: list[float]
    half_widths: list[float]
    episode_count: int
    measured_in: str | None


class FamilyHeader(Header):
    kind = "family"

    policy: dict[str, Any]  # parsed by PolicySpec.from_json
    members: dict[str, StoredMember]
    config: StoredConfig
    summary: TrainingSummary
    feature_map: StoredFeatureMap | None = None
    skill_calibration: StoredSkillCalibration | None = None
    training_id: str | None = None  # equal in all the families that one training run produces


class CheckpointHeader(Header):
    kind = "checkpoint"

    iteration: int
    steps: int
    seconds: float
    log_rows: int
    episode_length: float
    episode_return: float


class ReportHeader(Header):
    kind = "record"

    policy_digest: str
    env_info: dict[str, Any]
    overlay_indices: list[int]
