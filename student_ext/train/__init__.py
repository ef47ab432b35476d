"""The trainer behind `student-ext train`, `predict`, `export`, `grid` and `demo`.

`run.train` is the whole flow. It takes `settings`, and `start` builds the `inputs` and the
`architecture`. The `loop` trains them, `storage` saves each epoch, and `report` ends the run.
`serving` opens a saved run. `semi` stays where it is, since stored settings name its function.

The modules need the `train` extra; this one, `cli` and `settings` do not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .serving.model import Model, load

__all__ = ["Model", "load"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module(".serving.model", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
