import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import manyways
from manyways import Finite, InputError, Search, Sphere

STRATEGIES = ["gaussian-process", "evolution"]


def make_search(latents, budget, seed=0, strategy="gaussian-process"):
    return Search(SimpleNamespace(latents=latents, members={}), budget, seed, strategy)


def measure_similarity_to_optimum(strategy, budget, seed, score_sign=1):
    rng = np.random.default_rng(seed + 1000)
    optimum = Sphere().sample(1, rng)[0]
    search = make_search(Sphere(), budget, seed, strategy)
    for _ in range(budget):
        latent = search.ask()
        assert np.linalg.norm(latent) == pytest.approx(1, abs=1e-5)
        search.tell(latent, 500 + 100 * score_sign * (latent @ optimum + rng.normal(0, 0.1)))
    return search.best @ optimum


@pytest.mark.parametrize(
    ("strategy", "budget", "min_similarity"), [("gaussian-process", 20, 0.93), ("evolution", 60, 0.85)]
)
def test_the_search_maximizes_a_noisy_linear_score(strategy, budget, min_similarity):
    assert np.mean([measure_similarity_to_optimum(strategy, budget, seed) for seed in range(8)]) > min_similarity
    assert measure_similarity_to_optimum(strategy, budget, 0, score_sign=-1) < 0


def test_a_search_of_a_finite_family_tries_every_member_and_the_best_most_often():
    rng = np.random.default_rng(0)
    mean_scores = np.array([0, 0.2, 1, 0.1, 0.4])
    search = make_search(Finite(5), budget=40)
    for _ in range(40):
        latent = search.ask()
        search.tell(latent, latent @ mean_scores + rng.normal(0, 0.3))
    trial_counts = sum(latent for latent, _ in search.history)
    assert search.best.argmax() == trial_counts.argmax() == 2
    assert trial_counts.min() >= 1


def test_evolution_samples_then_mutates_then_stops_exploring_at_three_quarters_of_the_budget():
    search = make_search(Sphere(), 200, strategy="evolution")
    for _ in range(200):
        latent = search.ask()
        search.tell(latent, latent[0])
    latents = np.array([latent for latent, _ in search.history])
    distances = np.array([np.linalg.norm(latents[:index] - latents[index], axis=1).min() for index in range(1, 200)])
    assert (distances[:10] > 0).all()
    assert ((distances[10:149] > 0) & (distances[10:149] < 0.18)).sum() > 20
    assert not distances[149:].any()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_best_raises_before_the_first_score(strategy):
    with pytest.raises(InputError, match="no best latent yet"):
        _ = make_search(Sphere(), 15, strategy=strategy).best


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_invalid_tell_is_rejected_and_leaves_the_search_unchanged(strategy):
    reference, search = (make_search(Sphere(), 15, 3, strategy) for _ in range(2))
    for _ in range(15):
        latent = reference.ask()
        np.testing.assert_array_equal(search.ask(), latent)
        for arguments in [(latent, np.nan), (latent, "high"), (latent * 0.5, 1), ([1, 2], 1), ("unknown", 1)]:
            with pytest.raises(InputError):
                search.tell(*arguments)
        reference.tell(latent.tolist(), latent[1])
        search.tell(latent.tolist(), latent[1])
    np.testing.assert_array_equal(search.best, reference.best)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_failed_latent_is_never_recommended(strategy):
    search = make_search(Sphere(), 40, 3, strategy)
    for _ in range(40):
        latent = search.ask()
        search.tell(latent, latent[0], failed=latent[0] > 0.8)
    assert any(score is None for _, score in search.history)
    assert 0.4 < search.best[0] <= 0.8


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_reloaded_search_continues_identically(strategy, tmp_path):
    reference, reloaded = (make_search(Sphere(3, 0.125), 40, 3, strategy) for _ in range(2))
    for _ in range(40):
        latent = reference.ask()
        np.testing.assert_array_equal(reloaded.ask(), latent)
        for search in (reference, reloaded):
            search.tell(latent, latent[0], failed=latent[0] > 0.8)
        reloaded.save(tmp_path / "search.json")
        reloaded = Search.load(tmp_path / "search.json")
    assert [score for _, score in reloaded.history] == [score for _, score in reference.history]
    np.testing.assert_array_equal(reloaded.best, reference.best)


def test_another_file_is_neither_overwritten_by_nor_loaded_as_a_search(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text('env = "point"')
    for function in (make_search(Sphere(), 5).save, Search.load):
        with pytest.raises(InputError, match="is not a saved search"):
            function(path)


def test_searching_the_members_of_an_export_does_not_import_jax(cartpole_run, tmp_path):
    metadata_path = manyways.export(cartpole_run, tmp_path / "bot.onnx").with_suffix(".json")
    program = """
import sys, manyways
search = manyways.Search(sys.argv[1], 12, among="members")
for _ in range(12):
    search.tell(latent := search.ask(), latent[1])
print(search.best[1], "jax" in sys.modules)
"""
    best_score, imported_jax = subprocess.check_output(
        [sys.executable, "-c", program, metadata_path], text=True
    ).split()
    members = manyways.load(cartpole_run).members.values()
    assert float(best_score) == pytest.approx(max(member.latent[1] for member in members))
    assert imported_jax == "False"
