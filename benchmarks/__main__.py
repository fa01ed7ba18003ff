"""Runs the microbenchmarks, and writes their tables and plots.

What follows the options goes to pytest, as in `-k target` for the target shapes alone, or `--avx2`
to keep our kernels and the peak from using AVX-512.
"""

import json
import sys
from pathlib import Path

import click
import pytest

from benchmarks import cases, plots, report

_FILES = "test_speed.py", "test_training_step.py", "test_memory.py"


def _features(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    try:
        if path:
            cases.load_features(path)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return path


@click.command(
    help=__doc__, context_settings={"ignore_unknown_options": True, "show_default": True}
)
@click.option(
    "--out",
    default="benchmark-results",
    type=click.Path(file_okay=False, path_type=Path),
    help="Each run gets a new numbered folder in it.",
)
@click.option("--device", help="By default a GPU if there is one.")
@click.option("--rounds", default=7, type=click.IntRange(1), help="Turns at the target shapes.")
@click.option("--wide", is_flag=True, help="Add the wide grid of shapes and settings.")
@click.option(
    "--features",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    callback=_features,
    help="Add a case from torch.save({'q': ..., 'bank': ..., 'sigma': ...}).",
)
@click.argument("rest", nargs=-1, type=click.UNPROCESSED)
def main(out: Path, wide: bool, rest: tuple[str, ...], **options: object) -> None:
    earlier = [int(path.name) for path in out.glob("*") if path.name.isdecimal()]
    folder = out / str(max(earlier, default=0) + 1)
    folder.mkdir(parents=True)
    arguments = [f"--{name}={value}" for name, value in options.items() if value is not None]
    arguments += ["--wide"] * wide + [str(Path(__file__).with_name(name)) for name in _FILES]
    stored = folder / "results.json"
    quiet = "--quiet", "--benchmark-quiet", "--disable-warnings"
    status = pytest.main([*quiet, f"--benchmark-json={stored}", *arguments, *rest])
    if stored.exists() and stored.stat().st_size:
        results = report.Results(json.loads(stored.read_bytes()))
        (folder / "results.md").write_text(text := report.markdown(results), encoding="utf-8")
        plots.draw(results, folder)
        click.echo(f"\n{text}\nThe tables and plots are in {folder}")
    sys.exit(status)


if __name__ == "__main__":
    main()
