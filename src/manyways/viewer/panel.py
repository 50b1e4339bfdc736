"""One panel of the page: an environment instance that runs episodes of one style in real time."""

import time
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool

from manyways.core.env import HostVectorEnv
from manyways.core.task import Task
from manyways.policy.family import Family
from manyways.viewer.controls import HumanPlayer
from manyways.viewer.live_episode import AgentSettings, LiveEpisode
from manyways.viewer.live_statistics import LiveStatistics
from manyways.viewer.rendering import InterpolatingAdapter, render_jpeg
from manyways.viewer.style import Style

_SECONDS_BETWEEN_EPISODES = 1.0
_SECONDS_BETWEEN_HUMAN_EPISODES = 2.5
_MAX_STEPPING_SECONDS = 0.02  # in one frame; a slow environment then runs under the requested speed


@dataclass
class SharedSettings:
    """What all panels have in common. With equal `seed` and `fixed_contexts`, their n-th episodes start equally."""

    task: Task
    family: Family
    seed: int
    fixed_contexts: dict[str, float] = field(default_factory=dict)
    is_deterministic: bool = False
    is_paused: bool = False
    speed: float = 1.0
    can_render: bool = True


class Panel:
    """After a change to a public attribute or to `shared`, call `apply_settings` or `restart`."""

    def __init__(self, panel_id: int, envs: HostVectorEnv, shared: SharedSettings, style: Style) -> None:
        self.id = panel_id
        self.envs = envs
        self.style = style
        self.skill: float | None = None
        self.opponent: str | None = None  # the member that controls every agent but the first
        self.human: HumanPlayer | None = None
        self.statistics = LiveStatistics(shared.task.features, shared.task.spec.agents)
        self._shared = shared
        self._image: bytes | None = None
        self._is_image_stale = True
        self._episode_index = 0
        self._step_fraction = 0.0  # of the interval between two steps
        self._seconds_since_end = 0.0
        self.apply_settings()
        self.restart()

    @property
    def is_waiting_for_human(self) -> bool:
        human = self.human
        if human is None or not self.episode.is_acting[human.agent_index]:
            return False
        if human.waits_for_move:
            return True
        return not self.episode.step_count and not human.has_legal_press(self.episode.get_mask(human.agent_index))

    @property
    def is_waiting_for_start(self) -> bool:
        """Whether the first episode since `restart` runs in real time and has had no input from the person yet."""
        is_real_time = self.human is not None and not self.human.waits_for_move
        return is_real_time and self._episode_index == 0 and self.is_waiting_for_human

    @property
    def return_agents(self) -> Bool[np.ndarray, " agents"]:
        """The agents whose return is shown: the person's, or else those of `feature_agents`."""
        return np.asarray(self._settings.is_human) if self.human else self.feature_agents

    @property
    def feature_agents(self) -> Bool[np.ndarray, " agents"]:
        """The agents whose features are shown: those that have the panel's style, unless they play each other."""
        spec = self._shared.task.spec
        if self.human and spec.agents > 1:
            return ~np.asarray(self._settings.is_human)
        has_opponents = self.opponent is not None or spec.rewards == "zero-sum"
        return np.arange(spec.agents) < (1 if has_opponents else spec.agents)

    def apply_settings(self) -> None:
        """Use the current settings from the next step on."""
        family = self._shared.family
        agent_indices = np.arange(self._shared.task.spec.agents)
        latents = np.tile(self.style.latent, (len(agent_indices), 1))
        handicap = family.compute_handicap(self.style.latent, 1.0 if self.skill is None else self.skill)
        handicaps = np.full(len(agent_indices), handicap, np.float32)
        if self.opponent is not None and self.human is None:
            latents[1:] = family.latent(self.opponent)
            handicaps[1:] = 0
        self._settings = AgentSettings(
            latents=latents,
            handicaps=handicaps,
            is_deterministic=(handicaps == 0) & self._shared.is_deterministic,  # a handicap acts through sampling
            is_human=agent_indices == (self.human.agent_index if self.human else -1),
        )
        self.statistics.discard_history()

    def restart(self) -> None:
        """Start the first episode of the shared seed."""
        self._start_episode(0)
        self.statistics.discard_history()

    def advance(self, seconds: float) -> bool:
        """Take the steps that are due after `seconds` at normal speed. Return whether the image may have changed."""
        human = self.human
        if self.episode.is_over:
            self._seconds_since_end += seconds
            if self._seconds_since_end >= (_SECONDS_BETWEEN_HUMAN_EPISODES if human else _SECONDS_BETWEEN_EPISODES):
                self._start_episode(self._episode_index + 1)
            return self._is_image_stale
        if human and self.is_waiting_for_human:
            if not self.episode.step_count and not human.waits_for_move:
                return self._is_image_stale
            if human.has_legal_press(self.episode.get_mask(human.agent_index)):
                self.step()
                self._step_fraction = 0.0
                return True

        previous_fraction = self._step_fraction
        self._step_fraction += seconds * self._shared.task.spec.fps
        deadline = time.perf_counter() + _MAX_STEPPING_SECONDS
        while self._step_fraction >= 1 and time.perf_counter() < deadline:
            if self.episode.is_over or self.is_waiting_for_human:
                break
            self.step()
            self._step_fraction -= 1
        self._step_fraction = 1.0 if self.episode.is_over else min(self._step_fraction, 1.0)
        if isinstance(self.envs, InterpolatingAdapter) and self._step_fraction != previous_fraction:
            self._is_image_stale = True
        return self._is_image_stale

    def step_once(self) -> None:
        """Take one step regardless of the clock, unless it needs the person's move."""
        if self.episode.is_over:
            self._start_episode(self._episode_index + 1)
        elif not (self.human and self.human.waits_for_move and self.is_waiting_for_human):
            self.step()
            self._step_fraction = 1.0

    def step(self) -> None:
        human = self.human
        human_action = None
        if human:
            human_action = human.compute_action(self.episode.get_mask(human.agent_index))
            human.clear_presses()
        self._is_image_stale = True
        self.statistics.add_step(*self.episode.step(self._shared.family.policy, self._settings, human_action))
        if self.episode.is_over:
            self.statistics.finish_episode(self.return_agents, self.feature_agents)

    def render(self) -> bytes | None:
        """Return the current JPEG, or None if the environment does not render."""
        if self._is_image_stale:
            self._is_image_stale = False
            self._image = None
            if self._shared.can_render:
                self._image = render_jpeg(self.envs, self._step_fraction)
        return self._image

    def _start_episode(self, episode_index: int) -> None:
        shared = self._shared
        task = shared.task
        rng = np.random.default_rng([shared.seed, episode_index])
        sampled_contexts = task.context_to_dict(task.scale_uniform_to_contexts(rng.random(len(task.ranges))))
        contexts = np.array(list((sampled_contexts | shared.fixed_contexts).values()), np.float32)
        self.episode = LiveEpisode(task, self.envs, contexts, rng, shared.family.policy.spec.memory_size)
        self.statistics.start_episode()
        if self.human:
            self.human.clear_presses()
        self._episode_index = episode_index
        self._step_fraction = 0.0
        self._seconds_since_end = 0.0
        self._is_image_stale = True
