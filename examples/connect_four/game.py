"""PettingZoo's Connect Four, with two numbers in `info` that describe each move."""

from pettingzoo.classic.connect_four import connect_four
from pettingzoo.utils import BaseWrapper

CENTER_COLUMN = 3


class ConnectFour(BaseWrapper):
    def __init__(self) -> None:
        super().__init__(connect_four.env())

    def step(self, action: int | None) -> None:
        agent = self.agent_selection
        super().step(action)
        if action is not None:  # None is the last step of a player whose game has ended
            offset = action - CENTER_COLUMN
            self.infos[agent] = {"side": offset, "width": abs(offset)}
