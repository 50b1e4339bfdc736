import itertools

from probes import SMALL_PPO, CounterEnv

import manyways


class LongFourthEpisodeEnv(CounterEnv):
    """Its first three episodes are short, and the fourth is longer than the run."""

    def __init__(self):
        super().__init__()
        self.lengths = itertools.chain([2] * 3, itertools.repeat(0))

    def reset(self, **options):
        self.length = next(self.lengths)
        return super().reset(**options)


def test_unfinished_episodes_count_toward_the_episode_length():
    """Selection's cost is estimated from this length. Each of the 16 instances takes 100 steps, 6 in short episodes."""
    family = manyways.train(LongFourthEpisodeEnv, steps=1600, quality=0, settings=SMALL_PPO, progress=False)
    assert family.summary["episode_length"] > 90


def test_the_anchor_has_no_logged_return_until_one_of_its_episodes_has_ended():
    def get_last_row(length):
        rows = []
        manyways.train(
            lambda: CounterEnv(length), steps=640, settings=SMALL_PPO | {"max_steps": 50}, progress=rows.append
        )
        return rows[-1]

    assert "anchor_return" in get_last_row(2)
    assert "anchor_return" not in get_last_row(50)
