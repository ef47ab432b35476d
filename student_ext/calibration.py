"""How far a model's confidence is from its accuracy."""

from torch import Tensor

from student_ext.loss.checks import check_integer


def calibration_error(confidence: Tensor, correct: Tensor, bins: int = 15) -> float:
    """Expected calibration error, from each row's top probability and whether it was right."""
    check_integer("bins", bins, 1)
    if confidence.ndim != 1 or correct.shape != confidence.shape or not len(confidence):
        raise ValueError(
            "confidence and correct must both have shape [N] with N >= 1, "
            f"but have {tuple(confidence.shape)} and {tuple(correct.shape)}"
        )
    confidence = confidence.float()
    index = (confidence * bins).long().clamp(max=bins - 1)
    gaps = confidence.new_zeros(bins).index_add(0, index, confidence - correct.float())
    return gaps.abs().sum().item() / len(confidence)
