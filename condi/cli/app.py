"""Declares the `condi` command's subcommands and options.

What is slow to import is imported by the subcommand that needs it, which keeps `--help` quick.
"""

import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
import torch
import torch.distributed as dist

from condi.detection.calibration import FALSE_ALARMS
from condi.errors import InputError, is_out_of_memory
from condi.pipeline import train_files
from condi.settings import DEFAULTS_BY_KIND, PRESETS, SCORES, Settings, type_of
from condi.training.trainer import choose_device

PATH = click.Path(path_type=Path, readable=False)
device_option = click.option("--device", help="cpu or cuda. By default a GPU if there is one.")


class _OneLineErrors(click.Group):
    """Shows warnings, and errors that the user can correct, as one line without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the terminal's encoding.
            sys.stdout.reconfigure(errors="backslashreplace")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: click.echo(
                f"Note: {message}", err=True
            )
            try:
                return super().invoke(ctx)
            except (InputError, FloatingPointError) as error:
                raise click.ClickException(" ".join(str(error).splitlines())) from error
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                raise click.ClickException(
                    "out of memory; try smaller batches or less data"
                ) from error


@click.group(cls=_OneLineErrors, context_settings={"max_content_width": 100})
@click.version_option(package_name="hsic-kernels")
def main() -> None:
    """Train out-of-distribution detectors by the Conditional-i method."""


def _settings_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds a flag for each field of Settings.

    Each defaults to None, so that a flag which was not given does not override a preset.
    """
    for setting in reversed(fields(Settings)):
        flag = setting.name.replace("_", "-")
        kind, allowed = type_of(setting.type), setting.metadata["allowed"]
        by_kind = [
            f"{values[setting.name]} for {data}"
            for data, values in DEFAULTS_BY_KIND.items()
            if setting.name in values
        ]
        default = (
            ""
            if setting.default is None
            else f"  [default: {', '.join([str(setting.default), *by_kind])}]"
        )
        command = click.option(
            f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}",
            type=click.Choice(allowed) if allowed and isinstance(allowed, tuple) else kind,
            default=None,
            help=setting.metadata["help"] + default,
        )(command)
    return command


def _reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags that say how to read a table. A run remembers the names of its columns."""
    for option in (
        click.option("--decimal", type=click.Choice([".", ","]), help="If numbers do not show it."),
        click.option("--encoding", help="Of text files, such as cp1252.  [default: utf-8]"),
        click.option("--id-column", help="No feature, but copied to the scores.  [default: id]"),
        click.option("--text-column", help="The model sees only this.  [default: text]"),
        click.option("--label-column", help="The classes.  [default: label]"),
    ):
        command = option(command)
    return command


@contextmanager
def _process_group(device: str | None) -> Iterator[str | None]:
    """Under torchrun, joins the process group for the block. It yields this process's device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
        yield device
        return
    gpu = choose_device(device).type == "cuda"
    if gpu:
        torch.cuda.set_device(choose_device(device := f"cuda:{os.environ['LOCAL_RANK']}"))
    dist.init_process_group("nccl" if gpu else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()


@main.command()
@click.option("--inliers", type=PATH, help="Training data, with labels if you have them.")
@click.option("--outliers", type=PATH, multiple=True, help="Unlabelled. Several are joined.")
@click.option("--out", type=PATH, required=True, help="The run's folder.")
@click.option("--preset", type=click.Choice(PRESETS), help="The paper's settings. Flags win.")
@click.option("--resume", is_flag=True, help="Go on from the run's checkpoint, if it has one.")
@click.option("--overwrite", is_flag=True, help="Replace the folder's run, once this one ends.")
@_reading_options
@click.option("--ignore-column", "ignore_columns", multiple=True, help="No feature. May repeat.")
@click.option("--keep-minus-one", is_flag=True, help="The label -1 is a class, not an outlier.")
@device_option
@click.option("--workers", type=click.IntRange(0), default=0, help="Processes that load data.")
@_settings_options
def train(
    inliers: Path | None, outliers: tuple[Path, ...], device: str | None, **options: Any
) -> None:
    """Train a detector."""
    given = {name: value for name, value in options.items() if value is not None}
    with _process_group(device) as own_device:
        detector = train_files(inliers, outliers, device=own_device, **given)
    if os.environ.get("RANK", "0") == "0":
        click.echo(f"Finished {options['out']}. Its score is {detector.score}.")


@main.command("eval")
@click.argument("runs", metavar="RUN...", type=PATH, nargs=-1, required=True)
@click.option("--inliers", type=PATH, required=True, help="Test inliers. Labels give the accuracy.")
@click.option("--outliers", type=PATH, multiple=True, help="A test set. May repeat.")
@click.option(
    "--score",
    "scores",
    type=click.Choice(SCORES),
    multiple=True,
    help="Besides the run's own and the paper's. By default all.",
)
@click.option("--report", "joint_report", type=PATH, help="Also write one report on all the runs.")
@click.option("--overwrite", is_flag=True, help="Replace files that condi did not write.")
@_reading_options
@device_option
def evaluate(runs: tuple[Path, ...], **options: Any) -> None:
    """Test runs, and write metrics.json and report.html in each. Several are compared."""
    from condi.cli.evaluate import evaluate_runs

    evaluate_runs(runs, **options)


@main.command()
@click.argument("folder", metavar="RUN", type=PATH)
@click.argument("path", type=PATH)
@click.option("--out", type=PATH, required=True, help="The CSV file to write.")
@click.option("--score", "name", type=click.Choice(SCORES), help="By default the run's own.")
@click.option(
    "--false-alarms",
    type=float,
    default=FALSE_ALARMS,
    show_default=True,
    help="The share of held-out inliers that the threshold flags.",
)
@click.option("--overwrite", is_flag=True, help="Replace a file that does not hold scores.")
@_reading_options
@device_option
def score(**options: Any) -> None:
    """Classify each input, and say whether it is an outlier."""
    from condi.cli.score import run

    run(**options)


@main.command()
@click.option("--epochs", type=click.IntRange(min=1), default=50, show_default=True)
@click.option(
    "--seeds", type=click.IntRange(min=1), default=3, show_default=True, help="Runs to average."
)
def demo(epochs: int, seeds: int) -> None:
    """Compare Conditional-i with plain training on digits, offline."""
    from condi.cli.demo import run

    run(epochs, seeds)
