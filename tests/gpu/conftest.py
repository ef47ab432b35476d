import pytest


@pytest.fixture
def large(fused):
    """B, K and D that take a GPU's large tiles, with ragged edges. The CPU only rehearses."""
    return (1030, 4501, 328) if fused.device == "cuda" else (20, 70, 24)
