"""Finding wrong labels, during training or from embeddings."""

from .embeddings import find_label_issues
from .issues import LabelIssues
from .scores import LabelScores

__all__ = ["LabelIssues", "LabelScores", "find_label_issues"]
