"""`student-ext train`, `predict`, `grid` and `demo`. Each imports the extra only when it runs."""

from __future__ import annotations

from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
from click.core import ParameterSource

from .settings import AXES, Runtime, Settings, flag

_ALIASES = {"--batch-size": ["-b"]}
_TYPES = {"bool": click.BOOL, "int": click.INT, "float": click.FLOAT, "str": click.STRING}
_PATH = click.Path(path_type=Path)


class _Several(click.ParamType):
    """Values separated by commas."""

    def __init__(self, each: click.ParamType) -> None:
        self.each, self.name = each, f"{each.name},..."

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if not isinstance(value, str):
            return value
        return [self.each.convert(part.strip(), param, ctx) for part in value.split(",")]


class _Setting(click.Option):
    group = ""


class _Grouped(click.Command):
    """Lists the settings under their groups' headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option):
                group = parameter.group if isinstance(parameter, _Setting) else "Options"
                groups.setdefault(group, []).append(parameter.get_help_record(ctx))
        for group, records in groups.items():
            with formatter.section(group):
                formatter.write_dl(records)


def _settings_options(axes: tuple[str, ...] = ()) -> list[click.Parameter]:
    """One flag for each field of `Settings`; those named in `axes` take lists."""
    options: list[click.Parameter] = []
    for setting in [f for f in fields(Settings) if f.metadata]:
        name, about = flag(setting.name), setting.metadata
        kind = click.Choice(about["choices"]) if about["choices"] else _TYPES[str(setting.type)]
        text = about["help"]
        if setting.default is None and "[default" not in text:
            text += "  [default: from the data]"
        option = _Setting(
            [f"{name}/--no-{name[2:]}" if kind is click.BOOL else name, *_ALIASES.get(name, [])],
            type=_Several(kind) if setting.name in axes else kind,
            default=setting.default,
            help=text,
            show_default=bool(setting.default),
        )
        option.group = about["group"]
        options.append(option)
    return options


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """The flags that the user typed; the preset and the data decide the rest."""
    source = click.get_current_context().get_parameter_source
    return {key: value for key, value in options.items() if source(key) != ParameterSource.DEFAULT}


_device = click.option("--device", default="auto", help="cpu or cuda.  [default: cuda if present]")
_workers = click.option(
    "-j", "--workers", type=click.IntRange(0), default=Runtime.workers,
    help="Processes that decode image files.  [default: one for each core, up to 8]",
)  # fmt: skip
_plots = click.option("--plots/--no-plots", default=True, help="Draw the pictures at the end.")


def _runtime(options: dict[str, Any], resume: bool) -> Runtime:
    return Runtime(resume, **{key: options.pop(key) for key in ("device", "workers", "plots")})


@click.command(cls=_Grouped, params=_settings_options())
@click.argument("data")
@click.option("--output", type=_PATH, required=True, help="A new directory for this run.")
@click.option("--resume", is_flag=True, help="Continue the run in that directory, if there is one.")
@_device
@_workers
@_plots
def train(output: Path, resume: bool, **options: Any) -> None:
    """Train a classifier on DATA, whose labels may be wrong.

    DATA is a directory of class folders, a list of paths and labels, an .npz file, or the root of
    WebVision, ANIMAL-10N, MNIST or CIFAR.
    """
    from . import run

    runtime = _runtime(options, resume)
    metrics = run.train(_given(options), output, runtime)
    # Only rank 0 has the metrics.
    for name in ("test", "imagenet"):
        if metrics and metrics.get(f"{name}_accuracy") is not None:
            top1, top5 = metrics[f"{name}_accuracy"], metrics[f"{name}_top5"]
            click.echo(f"{name} accuracy {top1:.2f}%, top-5 {top5:.2f}%")
    if metrics:
        click.echo(f"model and figures are in {output}")


@click.command()
@click.argument("directory", metavar="DIR", type=_PATH)
@click.argument("images", type=_PATH, nargs=-1, required=True)
@click.option("--output", type=_PATH, help="A new CSV file.  [default: standard output]")
@click.option("--topk", type=click.IntRange(1), default=1, help="Classes for each sample.")
@click.option("--gradcam", type=_PATH, help="Also draw the images' Grad-CAM into this new file.")
@_device
@_workers
def predict(directory: Path, images: tuple[Path, ...], **options: Any) -> None:
    """Classify IMAGES with the model that `train` left in DIR.

    IMAGES are image files, folders of them, .npy arrays, or .npz archives.
    """
    from student_ext.data.files import write_csv

    from .predict import COLUMNS, Predictor

    for path in filter(None, (options["output"], options["gradcam"])):
        if path.exists():
            raise ValueError(f"{path} exists; choose another name")
    predictor = Predictor(directory, options["device"], options["workers"])
    if options["gradcam"]:
        predictor.draw_grad_cam(images, options["gradcam"])
    rows = (
        (name, label, round(p, 6)) for name, label, p in predictor.rows(images, options["topk"])
    )
    with TemporaryDirectory() as scratch:
        table = options["output"] or Path(scratch, "predictions.csv")
        write_csv(table, COLUMNS, rows)
        if not options["output"]:
            click.echo(table.read_text("utf-8"), nl=False)


@click.command(cls=_Grouped, params=_settings_options(AXES))
@click.argument("data")
@click.option("--output", type=_PATH, required=True, help="A new directory for the runs.")
@click.option("--resume", is_flag=True, help="Keep the runs that are there, and do the rest.")
@_device
@_workers
@_plots
def grid(output: Path, resume: bool, **options: Any) -> None:
    """Train on DATA with every combination of the values given with commas.

    Prints the test accuracy's mean and standard deviation over the seeds, and the published figure
    where the set-up is the published one.
    """
    from .grid import run_grid

    runtime = _runtime(options, resume)
    table = run_grid(_given(options), output, runtime)
    if table is not None:
        click.echo(table.to_string(index=False, na_rep="-", float_format="{:.2f}".format))


@click.command()
@click.option("--output", type=_PATH, help="Keep both runs here, with pictures and label report.")
@click.option("--epochs", type=click.IntRange(1), default=80, show_default=True)
def demo(output: Path | None, epochs: int) -> None:
    """Compare a linear head with the Student head on digits with 40% wrong labels."""
    from .demo import compare

    with TemporaryDirectory() as scratch:
        metrics = compare(output or Path(scratch), epochs, keep=output is not None)
    student = f"Student head ({metrics['student']['backend']} backend)"
    click.echo("\nTest accuracy after training on digits with 40% wrong labels:")
    for name, head in (("linear head + cross-entropy", "linear"), (student, "student")):
        click.echo(f"  {name:<30} {metrics[head]['test_accuracy']:5.1f}%")
