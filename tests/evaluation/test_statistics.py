import numpy as np
import pytest

from manyways.evaluation.statistics import ReferenceReturns, compute_ci_half_width

RANDOM_RETURNS = np.array([0.0, 1, 0, 0])


def test_ci_half_width_uses_students_t():
    # t = 12.706 for one degree of freedom, and the standard error is 1.
    assert compute_ci_half_width(np.array([1.0, 3])) == pytest.approx(12.706, abs=1e-3)


def test_quality_interval_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(400):
        random, anchor, member = rng.normal([[-1000], [-200], [-280]], [[150], [80], [100]], (3, 20))
        reference = ReferenceReturns(random, anchor)
        error = abs(reference.compute_quality(member) - 0.9)
        is_covered.append(error <= reference.compute_quality_half_width(member))
    assert 0.92 <= np.mean(is_covered) <= 0.98


def test_insignificant_gain_over_random_policy_is_not_learned():
    assert not ReferenceReturns(RANDOM_RETURNS, anchor=np.array([1.0, 0, 1, 0])).learned


def test_significant_gain_over_random_policy_is_learned():
    assert ReferenceReturns(RANDOM_RETURNS, anchor=np.array([5.0, 5, 5, 4])).learned
