"""Walker2d and Ant on MuJoCo. MuJoCo is imported only when an environment is opened."""

from manyways.envs.locomotion.settings import LocomotionConfig

ENV = LocomotionConfig

_TASKS = {
    "walk": "moves forward under a ceiling, in varying gravity",
    "jump": "is rewarded for forward speed only in the air, in varying gravity",
    "both": "walks or jumps, depending on the context `task`",
}
PRESETS: dict[str, tuple[str, dict]] = {}
for _body, _title in (("walker2d", "Walker2d"), ("ant", "Ant")):
    PRESETS[_body] = (f"Gymnasium's {_title}-v5, batched", {"body": _body})
    for _task, _description in _TASKS.items():
        PRESETS[f"{_body}/{_task}"] = (f"{_title} {_description}", {"body": _body, "task": _task})

__all__ = ["ENV", "PRESETS", "LocomotionConfig"]
