"""The episodes and clips that a report shows. A run stores them, so rendering a page needs no environment."""

import copy
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import pydantic
from jaxtyping import Float

from manyways.core.errors import wrap_file_errors
from manyways.core.task import Task
from manyways.evaluation.episode_data import EvaluationData, EvaluationEnvInfo, collect_evaluation_data
from manyways.evaluation.evaluator import Episodes, Evaluator
from manyways.evaluation.statistics import ReferenceReturns
from manyways.evaluation.verdict import build_verdict
from manyways.policy.family import Family, Member
from manyways.reports.budget import EpisodePlan, estimate_step_seconds, plan_episodes
from manyways.reports.episode_recorder import EpisodeRecorder
from manyways.reports.labels import get_member_letter
from manyways.storage.headers import ReportHeader
from manyways.storage.serialization import flatten_with_keys, load_arrays, save_arrays

Latent = Float[np.ndarray, " latent"]

_MAX_NUM_ENVS = 256
_MAX_OVERLAY_MEMBERS = 8
_MIN_CLIP_TIME_FRACTION = 0.5  # of the time limit, even if the episodes took longer than planned
_CLIP_KEY_PREFIX = "clips."
# Format-1 reports printed latents with three decimals, and users added those as members.
_LATENT_TOLERANCE = 5.1e-4


@dataclass
class ReportData:
    """All indices refer to `latents`, which begins with the latents of `evaluation_data`."""

    policy_digest: str  # of the weights that were evaluated
    latents: Float[np.ndarray, "latents latent"]
    evaluation_data: EvaluationData | None  # None if the time limit allowed too few episodes
    clips: dict[int, bytes] = field(default_factory=dict)  # MP4 files by index
    overlay_png: bytes | None = None
    overlay_labels: dict[int, str] = field(default_factory=dict)  # by index, as drawn in `overlay_png`
    is_training_env: bool = True

    @classmethod
    def collect(
        cls,
        family: Family,
        task: Task,
        with_clips: bool,
        *,
        time_limit: float | None = None,
        evaluator: Evaluator | None = None,
        is_training_env: bool = True,
        on_progress: Callable[[str], object] | None = None,
    ) -> Self:
        """Evaluate sampled latents of `family` on `task` and, if `with_clips` is true, record clips.

        Args:
            time_limit: in seconds. With None, every evaluated latent gets a clip, however slow `task` is.
            evaluator: an open evaluator of `family.policy` on `task`, to reuse its compiled rollout and instances.
            is_training_env: whether the results that selection stored describe `task`. If so, they are reused.
        """
        start_time = time.perf_counter()
        show_progress = on_progress or (lambda _: None)
        show_progress("report: evaluating sampled latents")
        # A sweep's runs have no clips, and its comparison needs episodes, which only `minutes` may then deny.
        is_optional = with_clips or bool(family.config.get("minutes"))
        evaluated_family = _drop_measured_members(family, task) if is_training_env else family
        plan = plan_episodes(family, task, len(evaluated_family.members), time_limit)
        data = None
        if plan.fits_time_limit or not is_optional:
            data = _evaluate_latents(evaluated_family, task, plan, evaluator)
        latents = list(data.latents) if data else []
        candidate_latents = [np.array(candidate["latent"]) for candidate in family.summary.get("candidates", [])]
        for latent in (*(member.latent for member in family.members.values()), *candidate_latents):
            if find_latent_index(latents, latent) is None:
                latents.append(latent)
        latent_array = np.array(latents, np.float32).reshape(-1, family.latents.size)
        report_data = cls(family.compute_digest(), latent_array, data, is_training_env=is_training_env)
        if with_clips and latents:
            if time_limit is not None:
                remaining_seconds = time_limit - (time.perf_counter() - start_time)
                time_limit = max(remaining_seconds, _MIN_CLIP_TIME_FRACTION * time_limit)
            report_data._record_clips(family, task, time_limit, show_progress)
        return report_data

    def find_latent_index(self, latent: Latent) -> int | None:
        return find_latent_index(list(self.latents), latent)

    def get_clip(self, latent: Latent) -> bytes | None:
        index = self.find_latent_index(latent)
        return None if index is None else self.clips.get(index)

    def has_member_clips(self, family: Family) -> bool:
        return bool(self.clips) and all(self.get_clip(member.latent) for member in family.members.values())

    def save(self, path: Path) -> None:
        data = self.evaluation_data
        overlay_labels = ",".join(self.overlay_labels.values()).encode()
        tree: dict[str, object] = {
            "latents": self.latents,
            "clips": {str(index): np.frombuffer(clip, np.uint8) for index, clip in self.clips.items()},
            "overlay": np.frombuffer(self.overlay_png, np.uint8) if self.overlay_png else None,
            "overlay_labels": np.frombuffer(overlay_labels, np.uint8) if overlay_labels else None,
        }
        if data:
            tree["episodes"] = data.episodes
            tree["sampled_indices"] = data.sampled_indices
            tree["reference_returns"] = {"random": data.reference.random, "anchor": data.reference.anchor}
        header = ReportHeader(
            policy_digest=self.policy_digest,
            env_info=asdict(data.env_info) if data else {},
            overlay_indices=list(self.overlay_labels),
        )
        save_arrays(path, tree, header)

    @classmethod
    def load(cls, path: Path, family: Family) -> Self | None:
        """Return the stored data, or None if `path` does not exist or was collected with other weights."""
        if not path.exists():
            return None
        arrays, header = load_arrays(path, ReportHeader)
        if not family.matches_digest(header.policy_digest):
            return None
        with wrap_file_errors(path, "a complete report data file"):
            clips = {
                int(key.removeprefix(_CLIP_KEY_PREFIX)): array.tobytes()
                for key, array in arrays.items()
                if key.startswith(_CLIP_KEY_PREFIX)
            }
            if "overlay_labels" in arrays:
                labels = arrays["overlay_labels"].tobytes().decode().split(",")
            else:  # format 1 numbered the trajectories
                labels = [str(number) for number, _ in enumerate(header.overlay_indices, 1)]
            return cls(
                policy_digest=header.policy_digest,
                latents=arrays["latents"],
                evaluation_data=_restore_evaluation_data(arrays, header) if header.env_info else None,
                clips=clips,
                overlay_png=arrays["overlay"].tobytes() if "overlay" in arrays else None,
                overlay_labels=dict(zip(header.overlay_indices, labels, strict=True)),
            )

    def _record_clips(
        self, family: Family, task: Task, time_limit: float | None, show_progress: Callable[[str], object]
    ) -> None:
        # Imported here because FFmpeg is slow to load.
        from manyways.reports.video_clips import ClipRecorder, can_afford_clips

        letters: dict[int, str] = {}
        for position, member in enumerate(family.members.values()):
            index = self.find_latent_index(member.latent)
            assert index is not None
            letters.setdefault(index, get_member_letter(position))
        # Selection's candidates come last in `latents`, and are the most distinct.
        other_latents = {index: self.latents[index] for index in range(len(self.latents))[::-1] if index not in letters}
        if not can_afford_clips(task, len(letters), estimate_step_seconds(family, task), time_limit):
            return
        with EpisodeRecorder(task, family.policy) as episode_recorder:
            recorder = ClipRecorder(episode_recorder, family.summary.get("episode_length", 0), time_limit)
            show_progress(f"report: recording clips of {len(letters)} members")
            self.clips = recorder.record_members({index: self.latents[index] for index in letters})
            labels = dict(list(letters.items())[:_MAX_OVERLAY_MEMBERS])
            self.overlay_png = recorder.render_overlay({label: self.latents[index] for index, label in labels.items()})
            self.overlay_labels = labels if self.overlay_png else {}
            show_progress("report: recording clips of other latents")
            self.clips |= recorder.record_samples(other_latents)


def find_latent_index(latents: Sequence[Latent], latent: Latent) -> int | None:
    """Return the index of the entry of `latents` that equals `latent` up to rounding, or None."""
    distances = [np.abs(candidate - latent).max() for candidate in latents]
    return int(np.argmin(distances)) if distances and min(distances) <= _LATENT_TOLERANCE else None


def get_members_with_results(family: Family) -> dict[str, Member]:
    """Return the members whose stored results were measured in the environment of training."""
    verdict = build_verdict(family)
    return {
        name: member
        for name, member in family.members.items()
        # A format-1 file has no `measured_in`, and only the verdict recognizes its adapted members.
        if member.episodes and not member.measured_in
        if verdict.other_env or verdict.members[name].status != "other_env"
    }


def _drop_measured_members(family: Family, task: Task) -> Family:
    """Return a copy of `family` with only the members for which the page needs results that selection did not store."""
    if any(value_range.low < value_range.high for value_range in task.ranges.values()):
        return family  # the returns by context need every member's episodes
    measured_members = get_members_with_results(family)
    family = copy.copy(family)
    family.members = {name: member for name, member in family.members.items() if name not in measured_members}
    return family


def _evaluate_latents(family: Family, task: Task, plan: EpisodePlan, evaluator: Evaluator | None) -> EvaluationData:
    with nullcontext(evaluator) if evaluator else Evaluator(task, family.policy, max_num_envs=_MAX_NUM_ENVS) as active:
        return collect_evaluation_data(family, active, plan.sampled_count, plan.episode_count, seed=0)


def _restore_evaluation_data(arrays: dict[str, np.ndarray], header: ReportHeader) -> EvaluationData:
    episode_keys = flatten_with_keys({"episodes": Episodes._make(np.zeros(len(Episodes._fields)))})
    # The optional fields come last, and a file omits them if they are None.
    episodes = Episodes(*(arrays[key] for key in episode_keys if key in arrays))
    return EvaluationData(
        env_info=pydantic.TypeAdapter(EvaluationEnvInfo).validate_python(header.env_info),
        latents=arrays["latents"][: len(episodes.returns)],
        episodes=episodes,
        sampled_indices=arrays["sampled_indices"],
        reference=ReferenceReturns(arrays["reference_returns.random"], arrays["reference_returns.anchor"]),
    )
