import numpy as np
import pytest


@pytest.fixture
def clusters():
    """Builds (features, given labels, true labels) for classes of the given sizes."""

    def build(sizes=(40, 40, 40), dim=16, spread=0.4, noise=0.1):
        rng = np.random.default_rng(0)
        true = np.repeat(np.arange(len(sizes)), sizes)
        x = rng.normal(size=(len(sizes), dim))[true] + spread * rng.normal(size=(len(true), dim))
        given = true.copy()
        rows = rng.permutation(len(true))[: round(noise * len(true))]
        given[rows] = (true[rows] + rng.integers(1, len(sizes), len(rows))) % len(sizes)
        return x.astype(np.float32), given, true

    return build
