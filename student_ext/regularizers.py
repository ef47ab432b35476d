"""Self-Filtering's regularisers, as options of a head and as functions of any logits."""

from student_ext.loss.regularizers import (
    Confidence,
    Regularizer,
    WarmupConfidence,
    confidence,
    warmup_confidence,
)

__all__ = ["Confidence", "Regularizer", "WarmupConfidence", "confidence", "warmup_confidence"]
