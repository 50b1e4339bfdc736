"""Measure families that learned a turn-based game by self-play alone. Finished runs are reused.

    python benchmarks/board_games.py OUTPUT_DIRECTORY tictactoe [--seeds 0 1 2]
    python benchmarks/board_games.py OUTPUT_DIRECTORY connect-four-pgx [--variants default plain no-pool]
    python benchmarks/board_games.py OUTPUT_DIRECTORY connect-four
    python benchmarks/board_games.py OUTPUT_DIRECTORY leduc

tictactoe: the exact probability that the greedy anchor loses to a player that chooses uniformly among optimal moves.
connect-four: each member's win rate against a bot that wins when it can, blocks when it must, and is otherwise random.
leduc: the error of requested raise rates, and the quality at each. It needs rlcard, and connect-four-pgx needs pgx.
"""

import argparse
import time
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

import manyways
from manyways.experiments.experiment import make_evaluator
from manyways.numerics.returns import compute_quality
from manyways.storage.run_directory import RunDirectory

Cells = tuple[int, ...]  # 1 for the player to move, -1 for the opponent, 0 if empty

THIS_FILE = Path(__file__).resolve()
LEDUC_OPTIONS = {
    "env": "pettingzoo.classic.rlcard_envs.leduc_holdem:env",
    "features": f"{THIS_FILE}:compute_raise_feature",
}
GAMES: dict[str, dict[str, Any]] = {
    "tictactoe": {"env": "pettingzoo.classic.tictactoe.tictactoe:env", "minutes": 2},
    "connect-four": {"env": "pettingzoo.classic.connect_four.connect_four:env", "minutes": 10},
    "connect-four-pgx": {"env": "pgx:make", "env_args": {"env_id": "connect_four"}, "minutes": 10},
    "leduc": LEDUC_OPTIONS,
}
VARIANTS: dict[str, dict[str, Any]] = {"default": {}, "plain": {"method": "plain"}, "no-pool": {"self_play.pool": 0}}
TICTACTOE_LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))
ROWS, COLUMNS, LINE_LENGTH = 6, 7, 4
CONNECT_FOUR_LINES = np.array(
    [
        [(row + index * row_step) * COLUMNS + column + index * column_step for index in range(LINE_LENGTH)]
        for row, column in np.ndindex(ROWS, COLUMNS)
        for row_step, column_step in ((0, 1), (1, 0), (1, 1), (1, -1))
        if row + (LINE_LENGTH - 1) * row_step < ROWS and 0 <= column + (LINE_LENGTH - 1) * column_step < COLUMNS
    ]
)
GAMES_PER_SIDE = 500
LEDUC_RAISE_ACTION = 1
LEDUC_REQUESTS = 5
LEDUC_EPISODES = 8000


def compute_raise_feature(obs: object, action: int, info: Mapping[str, Any]) -> dict[str, float]:
    return {"raise_rate": float(action == LEDUC_RAISE_ACTION)}


def play_cell(cells: Cells, index: int) -> Cells:
    """Return the position after a move, as the next player sees it."""
    return tuple(-1 if cell_index == index else -cell for cell_index, cell in enumerate(cells))


def has_lost(cells: Cells) -> bool:
    return any(all(cells[index] == -1 for index in line) for line in TICTACTOE_LINES)


@cache
def compute_move_values(cells: Cells) -> dict[int, int]:
    """Return the minimax value of each legal move. A finished game has none."""
    values = {}
    for index in [] if has_lost(cells) else np.flatnonzero(np.equal(cells, 0)).tolist():
        next_cells = play_cell(cells, index)
        values[index] = 1 if has_lost(next_cells) else -max(compute_move_values(next_cells).values(), default=0)
    return values


def measure_tictactoe(family: manyways.Family) -> str:
    @cache
    def compute_loss_probability(cells: Cells, is_anchors_turn: bool) -> float:
        values = compute_move_values(cells)
        if not values:
            return float(is_anchors_turn and has_lost(cells))
        moves = [index for index, value in values.items() if value == max(values.values())]
        if is_anchors_turn:
            board = np.reshape(cells, (3, 3))
            obs = {"observation": np.int8(np.stack([board == 1, board == -1], -1)), "action_mask": board.ravel() == 0}
            moves = [int(family.act(obs, family.anchor, deterministic=True))]
        return float(np.mean([compute_loss_probability(play_cell(cells, move), not is_anchors_turn) for move in moves]))

    first, second = (compute_loss_probability((0,) * 9, is_first) for is_first in (True, False))
    return f"the greedy anchor loses {first:.2%} as the first player and {second:.2%} as the second"


def drop_pieces(
    boards: Int[np.ndarray, "games rows columns"], columns: Int[np.ndarray, " games"], piece: int
) -> Int[np.ndarray, "games rows columns"]:
    """Row 0 is the top. A full column is left unchanged."""
    games = np.arange(len(boards))
    rows = (boards[games, :, columns] == 0).sum(1) - 1
    boards = boards.copy()
    boards[games[rows >= 0], rows[rows >= 0], columns[rows >= 0]] = piece
    return boards


def has_line(boards: Int[np.ndarray, "games rows columns"], piece: int) -> Bool[np.ndarray, " games"]:
    return (boards.reshape(len(boards), -1)[:, CONNECT_FOUR_LINES] == piece).all(-1).any(-1)


def choose_bot_moves(boards: Int[np.ndarray, "games rows columns"], rng: np.random.Generator) -> np.ndarray:
    """The bot has the pieces -1. A win outranks a block, which outranks any random score."""
    scores = rng.random((len(boards), COLUMNS))
    for column in range(COLUMNS):
        for piece, bonus in ((-1, 4), (1, 2)):
            scores[:, column] += bonus * has_line(drop_pieces(boards, np.full(len(boards), column), piece), piece)
    return np.where(boards[:, 0] == 0, scores, -1).argmax(1)


def measure_win_rate(family: manyways.Family, latent: Float[np.ndarray, " latent"], deterministic: bool) -> float:
    rng = np.random.default_rng(0)
    boards = np.zeros((2 * GAMES_PER_SIDE, ROWS, COLUMNS), np.int8)
    boards[GAMES_PER_SIDE:] = drop_pieces(boards, choose_bot_moves(boards, rng), -1)[GAMES_PER_SIDE:]
    win_count = 0
    piece = 1
    while len(boards):
        if piece == 1:
            planes = np.int8(np.stack([boards == 1, boards == -1], -1))
            mask = boards[:, 0] == 0
            obs = {"observation": planes, "action_mask": mask} if family.policy.spec.obs.contains_mask else planes
            moves = family.act_batch(obs, latent, mask=mask, deterministic=deterministic, rng=rng)
        else:
            moves = choose_bot_moves(boards, rng)
        boards = drop_pieces(boards, moves, piece)
        is_won = has_line(boards, piece)
        win_count += is_won.sum() * (piece == 1)
        boards = boards[~is_won & (boards[:, 0] == 0).any(1)]
        piece = -piece
    return win_count / (2 * GAMES_PER_SIDE)


def measure_connect_four(family: manyways.Family) -> str:
    latents = {name: member.latent for name, member in family.members.items()}
    if family.anchor is not None:
        latents["anchor"] = family.anchor
    rates = [
        f"{name} {measure_win_rate(family, latent, False):.0%} ({measure_win_rate(family, latent, True):.0%})"
        for name, latent in latents.items()
    ]
    return f"{len(family.members)} members; win rates, sampled (greedy): {', '.join(rates)}"


def measure_leduc(family: manyways.Family) -> str:
    requests = np.linspace(*family.feature_ranges["raise_rate"], LEDUC_REQUESTS)
    latents = np.array([*(family.find_latent({"raise_rate": request}) for request in requests), family.anchor])
    with make_evaluator(family, **LEDUC_OPTIONS) as evaluator:
        results = evaluator.evaluate_with_baseline(latents, LEDUC_EPISODES, (0,))
    *returns, anchor_return = results.latents.returns.mean(1)
    qualities = compute_quality(np.array(returns), results.random.returns.mean(), anchor_return)
    # A hand in which the opponent folds first has no move, and so no raise rate.
    has_moved = results.latents.lengths > 0
    rates = np.average(results.latents.features[..., 0], axis=1, weights=has_moved)[:-1]
    rows = [
        f"{request:.0%} -> {rate:.1%} at quality {quality:.2f}"
        for request, rate, quality in zip(requests, rates, qualities, strict=True)
    ]
    return f"range {np.ptp(requests):.0%}, largest error {np.abs(rates - requests).max():.1%}: {', '.join(rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("game", choices=GAMES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--variants", choices=VARIANTS, nargs="+", default=["default"])
    parser.add_argument("--minutes", type=float, help="replaces the game's training time")
    arguments = parser.parse_args()
    options = GAMES[arguments.game] | ({"minutes": arguments.minutes} if arguments.minutes else {})
    measure = {"tictactoe": measure_tictactoe, "leduc": measure_leduc}.get(arguments.game, measure_connect_four)
    for variant in arguments.variants:
        for seed in arguments.seeds:
            path = arguments.output_directory / f"{arguments.game}-{variant}-{seed}"
            start_time = time.perf_counter()
            if not RunDirectory(path).is_finished:
                manyways.train(**options, out=path, seed=seed, settings=VARIANTS[variant], progress=False)
                print(f"{path.name}: training, selection and the report took {time.perf_counter() - start_time:.0f} s")
            family = manyways.load(path)
            print(f"{path.name}: {family.summary['steps']:,} steps; {measure(family)}", flush=True)


if __name__ == "__main__":
    main()
