"""Duplicates within the training set, and test samples that are copies of training samples.

Embeddings only propose pairs. A picture or a text is then compared with the other in full.
"""

from .search import Duplicates, Known

__all__ = ["Duplicates", "Known"]
