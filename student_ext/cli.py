"""The `student-ext` command."""

from typing import Any

import click
import torch

from student_ext import __version__, backends
from student_ext.audit.cli import audit, clean
from student_ext.data import InputError
from student_ext.data.errors import is_out_of_memory
from student_ext.loss import precision
from student_ext.train.cli import demo, export, grid, predict, train

_EXTRAS = {
    "datasets": "shards",
    "pyarrow": "shards",
    "py3langid": "text",
    "rapidfuzz": "text",
    "sentence_transformers": "text",
}


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Report what a user can fix in one line. Anything else keeps its traceback."""
        try:
            return super().invoke(ctx)
        except ModuleNotFoundError as error:
            extra = _EXTRAS.get(str(error.name).partition(".")[0], "train")
            raise click.ClickException(
                f'{error}. In the project\'s folder, run: pip install ".[{extra}]"'
            ) from error
        except (InputError, OSError) as error:
            raise click.ClickException(str(error)) from error
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0].rstrip(".") or "an allocation failed"
            raise click.ClickException(
                f"out of memory: {cause}. Free some memory, or raise the limit on it"
            ) from error


@click.group(cls=_Commands, commands=[demo, train, predict, export, grid, audit, clean])
@click.version_option(__version__, prog_name="student-ext")
def main() -> None:
    """Train classifiers on noisy labels with the Student loss, and find the wrong labels."""


@main.command()
def info() -> None:
    """List the backends, and say why any is missing."""
    click.echo(f"student-ext {__version__}, torch {torch.__version__}")
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU is visible"
    products = "bf16" if precision.cpu_has_bf16() else "float32 (no bf16 instructions)"
    details = {
        "cpu": f"{torch.get_num_threads()} threads; products under autocast: {products}",
        "cuda": gpu,
    }
    for device_type, detail in details.items():
        click.echo(f"\n{device_type}: {detail}")
        for backend in ("eager", "native", "triton"):
            reason = backends.why_missing(backend, device_type)
            click.echo(f"  {backend:<7} {f'missing: {reason}' if reason else 'available'}")
        click.echo(f"  auto    takes {backends.fastest(device_type)}")
