"""The messages that the page sends, and their validation."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, TypeAdapter, ValidationError

from manyways.core.errors import InputError

MAX_SPEED = 16


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class PanelMessage(Message):
    panel_id: int


class AcknowledgeFrame(Message):
    type: Literal["acknowledge_frame"]


class SetPlayback(Message):
    """A field that is None keeps its value."""

    type: Literal["set_playback"]
    is_paused: bool | None = None
    is_deterministic: bool | None = None
    speed: Annotated[float, Field(gt=0, le=MAX_SPEED)] | None = None


class StepOnce(Message):
    type: Literal["step_once"]


class Restart(Message):
    type: Literal["restart"]
    use_new_seed: bool = False


class SetContext(Message):
    type: Literal["set_context"]
    name: str
    value: float | None  # None samples it for each episode


class AddPanel(Message):
    type: Literal["add_panel"]


class RemovePanel(PanelMessage):
    type: Literal["remove_panel"]


class SetMember(PanelMessage):
    type: Literal["set_member"]
    name: str


class SetTarget(PanelMessage):
    type: Literal["set_target"]
    name: str
    value: float | None  # None frees the feature


class SetLatentAxes(PanelMessage):
    type: Literal["set_latent_axes"]
    first_axis: NonNegativeInt
    values: Annotated[list[Annotated[float, Field(ge=-1, le=1)]], Field(min_length=1)]


class SetSkill(PanelMessage):
    type: Literal["set_skill"]
    skill: Annotated[float, Field(ge=0, le=1)] | None  # None is the policy's full skill


class SetOpponent(PanelMessage):
    type: Literal["set_opponent"]
    name: str | None  # None is the panel's own style


class SaveMember(PanelMessage):
    type: Literal["save_member"]
    name: str


class TakeControl(PanelMessage):
    type: Literal["take_control"]
    agent_index: NonNegativeInt = 0
    waits_for_move: bool | None = None  # None chooses by the environment


class ReleaseControl(Message):
    type: Literal["release_control"]


class SetHeldControls(Message):
    type: Literal["set_held_controls"]
    control_indices: list[NonNegativeInt]  # in the order in which they were pressed


PanelCommand = RemovePanel | SetMember | SetTarget | SetLatentAxes | SetSkill | SetOpponent | SaveMember | TakeControl
Command = PanelCommand | SetPlayback | StepOnce | Restart | SetContext | AddPanel | ReleaseControl | SetHeldControls

_MESSAGE_ADAPTER: TypeAdapter[Command | AcknowledgeFrame] = TypeAdapter(
    Annotated[Command | AcknowledgeFrame, Field(discriminator="type")]
)


def parse_message(text: str | bytes) -> Command | AcknowledgeFrame:
    try:
        return _MESSAGE_ADAPTER.validate_json(text)
    except ValidationError as error:
        details = error.errors()[0]
        location = ".".join(map(str, details["loc"])) or "message"
        raise InputError(f"Invalid {location:.80}: {details['msg']:.200}.") from None
