import numpy as np
import pytest

from greenroom.arena.rating import Laplacian
from tests.support.tournaments import contemporary_pairs, uniform_pairs


@pytest.mark.parametrize("pairs", [uniform_pairs, contemporary_pairs])
@pytest.mark.parametrize("ground", [0, 170])
def test_it_agrees_with_the_dense_inverse(pairs, ground):
    rng, size = np.random.default_rng(ground), 400
    first, second = (
        np.concatenate([ends, np.arange(size - 1) + shift])
        for shift, ends in enumerate(pairs(size, 900, rng))
    )
    weights, right_side = rng.uniform(0.1, 5, len(first)), rng.normal(size=size)
    incidence = np.eye(size)[first] - np.eye(size)[second]
    free = np.arange(size) != ground
    inverse = np.zeros((size, size))
    inverse[np.ix_(free, free)] = np.linalg.inv((incidence.T * weights @ incidence)[np.ix_(free, free)])

    laplacian = Laplacian(first, second, weights, ground)
    assert laplacian.variances() == pytest.approx(inverse.diagonal())
    assert laplacian.solve(right_side) == pytest.approx(inverse @ right_side)
