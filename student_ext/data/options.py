"""The flags that say how to read a table. Each is a keyword of `load` too."""

from collections.abc import Callable, Mapping

import click

Options = Mapping[str, str | None]  # keyed as COLUMN_OPTIONS
NO_OPTIONS: Options = {}
COLUMN_OPTIONS = {
    "label_column": "The labels' column.  [default: `label`, or the only one left]",
    "path_column": "The pictures' column.  [default: the one that holds pictures]",
    "text_column": "The texts' column.  [default: `text`]",
    "id_column": "The column that names the rows.  [default: `id`]",
    "split_column": "The column of train and test, or `none`.  [default: the one that holds them]",
    "unlabelled": "The label that, like an empty one, marks a row as unlabelled.  [default: -1]",
    "encoding": "The encoding of a text table, such as cp1252.  [default: detected]",
}


def column_options(command: Callable) -> Callable:
    """Add the flags to a click command, which gets each as a string or None."""
    for name, text in reversed(COLUMN_OPTIONS.items()):
        command = click.option(f"--{name.replace('_', '-')}", metavar="NAME", help=text)(command)
    return command
