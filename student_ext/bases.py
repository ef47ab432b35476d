"""The base losses that a head's `base` may be. docs/loss.md has their formulas."""

from student_ext.loss.bases import (
    APL,
    CE,
    GCE,
    JNPL,
    JS,
    MAE,
    NAMES,
    SCE,
    Base,
    BaseLike,
    Focal,
    default,
)

__all__ = [
    "APL",
    "CE",
    "GCE",
    "JNPL",
    "JS",
    "MAE",
    "NAMES",
    "SCE",
    "Base",
    "BaseLike",
    "Focal",
    "default",
]
