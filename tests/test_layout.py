"""The package's imports point one way, and torch's private names stay in one file."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A part may import from those in earlier rows.
LAYERS = [
    {"torch_private"},
    {"loss"},
    {"backends"},
    {"triton_kernels", "head"},
    {"distributed", "export", "calibration", "selection", "row_adam", "bases", "regularizers"},
    {"hf"},
    {"__init__"},
    {"data", "progress"},
    {"encoders"},
    {"audit"},
    {"train"},
    {"cli"},
    {"__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
SOURCES = {
    ".".join(path.relative_to(top).with_suffix("").parts): path
    for top, folder in ((ROOT / "student_ext", ""), (ROOT, "triton_kernels"))
    for path in (top / folder).rglob("*.py")
}


def imports(module):
    """The package's modules that this one names, inside functions too."""
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if not isinstance(node, ast.ImportFrom):
            continue
        parts = (node.module or "").split(".")
        if not node.level and parts[0] != "student_ext":
            continue
        parent = module.split(".")[: -node.level] + parts if node.level else parts[1:]
        for alias in node.names:
            places = [[alias.name], [alias.name, "__init__"], [], ["__init__"]]
            names = (".".join(filter(None, parent + place)) for place in places)
            yield next(name for name in names if name in SOURCES)


def test_imports_point_down_and_have_no_cycle():
    graph = {module: set(imports(module)) - {module} for module in SOURCES}
    for module, used in graph.items():
        own = module.split(".")[0]
        for part in {name.split(".")[0] for name in used} - {own}:
            assert LEVEL[part] < LEVEL[own], f"{module} imports from {part}"
    graphlib.TopologicalSorter(graph).prepare()
    assert "loss.eager" in graph["backends.passes"]


def test_torchs_private_names_stay_in_one_file():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]")
    assert [name for name, path in SOURCES.items() if private.search(path.read_text())] == [
        "torch_private"
    ]


def test_the_documented_modules_are_real():
    from student_ext import bases, regularizers
    from student_ext.bases import GCE
    from student_ext.regularizers import Confidence

    assert [module.__name__ for module in (bases, regularizers)] == [
        "student_ext.bases",
        "student_ext.regularizers",
    ]
    assert (GCE, Confidence) == (bases.GCE, regularizers.Confidence)
