"""A reference implementation of Markov Soccer in plain Python. A state is (A's cell, B's cell, ball owner)."""

DIRECTIONS = {"right": (1, 0), "left": (-1, 0), "down": (0, 1), "up": (0, -1), "stand": (0, 0)}
GOALS = [[(5, 1), (5, 2)], [(-1, 1), (-1, 2)]]
PITCH = [(x, y) for x in range(5) for y in range(4)]
STATES = [(a, b, ball) for a in PITCH for b in PITCH if a != b for ball in (0, 1)]
MIRROR = {"right": "left", "left": "right", "down": "up", "up": "down", "stand": "stand"}


def apply_moves(state, moves, first):
    """Return the next state and A's reward. Moves are in the pitch's frame."""
    *cells, ball = state
    for player in (first, 1 - first):
        x, y = cells[player]
        dx, dy = DIRECTIONS[moves[player]]
        target = (x + dx, y + dy)
        if target == cells[1 - player]:
            ball = 1 - player
        elif target in PITCH:
            cells[player] = target
        elif ball == player and target in GOALS[player]:
            cells[player] = target
            return (*cells, ball), 1 - 2 * player
    return (*cells, ball), 0


def observe(state, player):
    sign = -1 if player == 0 else 1
    own_cell, opponent_cell = state[player], state[1 - player]
    pairs = [(own_cell, goal) for goal in GOALS[player][::sign]]
    pairs += [(opponent_cell, goal) for goal in GOALS[1 - player][::sign]]
    pairs.append((own_cell, opponent_cell))
    return [sign * (end[axis] - start[axis]) / 5 for start, end in pairs for axis in (0, 1)] + [state[2] == player]
