"""The trainer's commands. Each imports the extra only when it runs."""

from __future__ import annotations

import warnings
from dataclasses import fields
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from student_ext.data import InputError, check_output, column_options, load_samples, write_csv

from .settings import AXES, WORKERS, Runtime, Settings, flag

if TYPE_CHECKING:
    from .serving.model import Model

_SPELLINGS = {"batch_size": ["--batch-size", "-b"], "fine_tune": ["--fine-tune/--frozen"]}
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
        text, switch = about["help"], kind is click.BOOL
        if setting.default is None and "[default" not in text:
            text += "  [default: from the data]"
        option = _Setting(
            _SPELLINGS.get(setting.name, [f"{name}/--no-{name[2:]}" if switch else name]),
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


_device = click.option(
    "--device", default="auto", help="cpu, cuda or mps.  [default: cuda if present]"
)
_workers = click.option(
    "-j", "--workers", type=click.IntRange(0), default=WORKERS,
    help="Processes that decode image files.  [default: one for each core, up to 8]",
)  # fmt: skip
_plots = click.option("--plots/--no-plots", default=True, help="Draw the pictures at the end.")


_overwrite = click.option("--overwrite", is_flag=True, help="Replace outputs that exist.")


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

    DATA is a directory of class folders, a table of pictures or texts and their labels, an .npz
    file, shards, or the root of a published data set. Photos and texts start from a frozen
    pretrained encoder; --fine-tune trains that too, and --no-pretrained starts from scratch.
    """
    from . import run

    runtime = _runtime(options, resume)
    metrics = run.train(_given(options), output, runtime)
    # Only rank 0 has the metrics.
    if not metrics:
        return
    tested = "test" if metrics["test_accuracy"] is not None else "held_out"
    for name in (tested, "imagenet"):
        if metrics.get(f"{name}_accuracy") is not None:
            top1, top5 = metrics[f"{name}_accuracy"], metrics[f"{name}_top5"]
            line = f"{name.replace('_', '-')} accuracy {top1:.2f}%, top-5 {top5:.2f}%"
            if name == tested and "mean_class_accuracy" in metrics:
                line += f", mean recall {metrics['mean_class_accuracy']:.2f}%"
            if name == "held_out" and "noise_rate" not in metrics:
                line += " (agreement with the given labels)"
            click.echo(line)
    click.echo(f"model and figures are in {output}")


def _load(directory: Path, device: str) -> Model:
    from .serving.model import UnfinishedRun, load

    with warnings.catch_warnings(record=True, action="always", category=UnfinishedRun) as caught:
        model = load(directory, device)
    for warning in caught:
        click.echo(f"Warning: {warning.message}", err=True)
    return model


@click.command()
@click.argument("directory", metavar="RUN", type=_PATH)
@click.argument("sources", type=_PATH, nargs=-1, required=True)
@click.option("--output", type=_PATH, help="A new CSV file.  [default: standard output]")
@click.option("--topk", type=click.IntRange(1), default=1, help="Classes for each sample.")
@click.option("--gradcam", type=_PATH, help="Also draw the images' Grad-CAM into this new .png.")
@_overwrite
@column_options
@_device
@_workers
def predict(
    directory: Path,
    sources: tuple[Path, ...],
    output: Path | None,
    topk: int,
    gradcam: Path | None,
    overwrite: bool,
    device: str,
    workers: int,
    **columns: str | None,
) -> None:
    """Classify SOURCES with the model that `train` left in RUN.

    SOURCES are images, folders of them, tables of texts or paths, shards, or .npy or .npz files.
    """
    from .serving.predict import COLUMNS, explain, table
    from .storage.rundir import SETTINGS, read_json

    if gradcam and gradcam.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf", ".svg"):
        raise InputError(f"--gradcam {gradcam}: name a .png, .jpg, .pdf or .svg file")
    if gradcam and output and gradcam.resolve() == output.resolve():
        raise InputError(f"--output and --gradcam both name {output}")
    for path in filter(None, (output, gradcam)):
        check_output(path, [directory, *sources], overwrite)
    model, splits = _load(directory, device), []
    usual = read_json(directory / SETTINGS) if (directory / SETTINGS).exists() else {}
    for source in sources:
        splits.append(load_samples(source, partial(click.echo, err=True), usual, **columns))
        model.preprocessing.check(splits[-1])
    if gradcam:
        explain(model, splits, gradcam)
    with TemporaryDirectory() as scratch:  # nothing is printed unless all succeeds
        path = output or Path(scratch, "predictions.csv")
        write_csv(path, COLUMNS, table(model, splits, topk, workers))
        if not output:
            click.echo(path.read_text("utf-8"), nl=False)


@click.command()
@click.argument("directory", metavar="RUN", type=_PATH)
@click.option("--output", type=_PATH, required=True, help="A new .onnx or .pt2 file.")
@_overwrite
def export(directory: Path, output: Path, overwrite: bool) -> None:
    """Write the model in RUN as one file, with its preprocessing, classes and temperature."""
    from .serving.export import export

    if output.suffix.lower() not in (".onnx", ".pt2"):
        raise InputError(f"--output {output}: name an .onnx or a .pt2 file")
    if output.suffix.lower() == ".onnx" and not find_spec("onnxscript"):
        raise InputError('For ONNX, run in the project\'s folder: pip install ".[export]"')
    check_output(output, [directory], overwrite)
    model = _load(directory, "cpu")
    inputs = " and ".join(export(model, output))
    click.echo(f"{output} maps {inputs} to the probabilities of {len(model.classes):,} classes")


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
