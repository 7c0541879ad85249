"""The information matrix of paired comparisons, which is the Laplacian of the graph of who met whom."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse
from scipy.sparse import csgraph

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]

# Thinner layers are merged, since a small block costs more in Python than in arithmetic.
_SMALLEST_BLOCK = 64


class Laplacian:
    """Of a connected graph, with the node `ground` held at zero.

    A node meets only those at most one step nearer to the ground or farther from it, so in that order the
    matrix is block tridiagonal. Submissions meet their contemporaries, which keeps the blocks small.
    """

    def __init__(self, first: Ints, second: Ints, weights: Floats, ground: int) -> None:
        size = int(max(first.max(), second.max())) + 1
        one_way = sparse.csr_array((weights, (first, second)), shape=(size, size))
        graph = one_way + one_way.T
        self.diagonal: Floats = graph.sum(axis=1)
        steps = csgraph.dijkstra(graph, indices=ground, unweighted=True).astype(np.intp)
        self._order = np.argsort(steps, kind="stable")[1:]
        matrix = (sparse.diags_array(self.diagonal) - graph).tocsr()[self._order][:, self._order]
        self._blocks = _blocks(np.bincount(steps)[1:])
        self._links = [matrix[near, far] for near, far in pairwise(self._blocks)]
        # Each block's inverse, once all that lies beyond it has been eliminated.
        self._inverses = [_inverse(matrix[self._blocks[-1], self._blocks[-1]].toarray())]
        for block, link in zip(self._blocks[-2::-1], self._links[::-1], strict=True):
            beyond = link @ (link @ self._inverses[0]).T
            self._inverses.insert(0, _inverse(matrix[block, block].toarray() - beyond))

    def solve(self, right_side: Floats) -> Floats:
        parts = [right_side[self._order[block]] for block in self._blocks]
        for index in reversed(range(len(self._links))):
            parts[index] -= self._links[index] @ (self._inverses[index + 1] @ parts[index + 1])
        solved = [self._inverses[0] @ parts[0]]
        for link, inverse, part in zip(self._links, self._inverses[1:], parts[1:], strict=True):
            solved.append(inverse @ (part - link.T @ solved[-1]))
        return self._by_node(solved)

    def variances(self) -> Floats:
        """The diagonal of the inverse: the variance of each node's distance from the ground."""
        covariance = self._inverses[0]
        parts = [covariance.diagonal().copy()]
        for link, inverse in zip(self._links, self._inverses[1:], strict=True):
            carried = link @ inverse
            covariance = inverse + carried.T @ covariance @ carried
            parts.append(covariance.diagonal().copy())
        return self._by_node(parts)

    def _by_node(self, parts: list[Floats]) -> Floats:
        values = np.zeros(len(self.diagonal))
        values[self._order] = np.concatenate(parts)
        return values


def _blocks(layer_sizes: Ints) -> list[slice]:
    ends = np.cumsum(layer_sizes).tolist()
    bounds = [0]
    for end in ends:
        if end - bounds[-1] >= _SMALLEST_BLOCK or end == ends[-1]:
            bounds.append(end)
    return [slice(start, end) for start, end in pairwise(bounds)]


def _inverse(matrix: Floats) -> Floats:
    inverse: Floats = linalg.inv(matrix, overwrite_a=True, check_finite=False)
    return inverse
