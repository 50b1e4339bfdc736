"""Plays each member at three skill levels against random moves, as a game would call it."""

from game import ConnectFour

import manyways

GAME_COUNT = 100
SKILLS = {"easy": 0.3, "medium": 0.65, "hard": 1.0}

family = manyways.load("runs/connect_four")
env = manyways.fill_seats(ConnectFour(), "player_1", "random")
for name in family.members:
    for level, skill in SKILLS.items():
        win_count = 0
        for seed in range(GAME_COUNT):
            env.reset(seed=seed)
            for _ in env.agent_iter():
                obs, reward, terminated, truncated, _ = env.last()
                win_count += reward > 0
                env.step(None if terminated or truncated else family.act(obs, name, skill=skill))
        print(f"{name}, {level}: wins {win_count / GAME_COUNT:.0%} as the second player")
