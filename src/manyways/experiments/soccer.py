"""Markov Soccer: adaptation to held-out bots, and the round-robin tournament."""

from manyways.api import adapt, tournament
from manyways.experiments.experiment import Claim, Experiment, Families, Row, Table, make_variants
from manyways.latent_search.search import Strategy
from manyways.policy.family import Family

ROUND_ROBIN = "Round robin"
# Wins minus losses per game of the best response to each bot, computed by value iteration.
OPTIMAL_SCORES = {"straight": 0.736, "stand": 0.815, "oscillate-0": 0.791, "oscillate-1": 0.787, "random": 0.708}
_BASELINES = ("DIAYN*", "plain", "plain, entropy 0.1")
_GAMES_PER_TRIAL = 10
_EVALUATION_GAMES = 2000


def measure_bot_scores(family: Family, trial_count: int = 60, strategy: Strategy = "gaussian-process") -> Row:
    def find_best_score(bot: str) -> float:
        adaptation = adapt(
            family,
            env=f"soccer/{bot}",
            budget=_GAMES_PER_TRIAL * trial_count,
            trial_episodes=_GAMES_PER_TRIAL,
            strategy=strategy,
            episodes=_EVALUATION_GAMES,
        )
        return adaptation.winner.mean_return or 0.0

    percent_of_optimal = {bot: 100 * find_best_score(bot) / optimal for bot, optimal in OPTIMAL_SCORES.items()}
    return percent_of_optimal | {"rule-based": 1000 * find_best_score("rule-based")}


def _measure_soccer(families: Families) -> Table:
    result = tournament(list(families.values()))
    adap_index = list(families).index("ADAP")
    table = {}
    for index, (label, family) in enumerate(families.items()):
        scores = {"Against ADAP": 1000 * result.scores[index][adap_index], ROUND_ROBIN: 1000 * result.totals[index]}
        table[label] = measure_bot_scores(family) | scores
    table["ADAP, Algorithm 2"] = measure_bot_scores(families["ADAP"], strategy="evolution")
    table["ADAP, 15 trials"] = measure_bot_scores(families["ADAP"], trial_count=15)
    return table


def sum_bot_scores(row: Row) -> float:
    return sum(row[bot] for bot in OPTIMAL_SCORES)


def _adap_adapts_best(table: Table) -> bool:
    return all(sum_bot_scores(table["ADAP"]) > sum_bot_scores(table[baseline]) for baseline in _BASELINES)


def _adap_wins_round_robin(table: Table) -> bool:
    return all(table["ADAP"][ROUND_ROBIN] > table[baseline][ROUND_ROBIN] for baseline in _BASELINES)


EXPERIMENTS = {
    "soccer": Experiment(
        question="Does a search find a response to bots that were not in training, and who wins the round robin?",
        protocol="The best latent of 60 trials of 10 games is evaluated on 2,000 held-out games. The first five "
        "columns are percentages of the best possible score; the others are wins minus losses in 1,000 games. ADAP "
        "uses only the paper's diversity term, and a floor of 0.5, because a member that is poor in self-play may be "
        "the best response to a bot.",
        runs=make_variants(
            {"env": "soccer"},
            {
                "ADAP": {"quality": 0.5, "adap.rescue": 0, "adap.spread": 0},
                "DIAYN*": {"method": "diayn-star"},
                "plain": {"method": "plain"},
                "plain, entropy 0.1": {"method": "plain", "ppo.entropy": 0.1},
            },
        ),
        measure=_measure_soccer,
        claims=(
            Claim("ADAP", "ADAP adapts to the five bots better than each baseline", _adap_adapts_best),
            Claim("ADAP", "ADAP wins the round robin", _adap_wins_round_robin),
        ),
    )
}
