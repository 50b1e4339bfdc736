from manyways.numerics.seeding import derive_seed


def test_distinct_paths_derive_distinct_seeds():
    paths = [(0,), (0, 0), (0, 0, 0), (1,), (0, 1), (1, 0)]
    assert len({derive_seed(*path) for path in paths}) == len(paths)
