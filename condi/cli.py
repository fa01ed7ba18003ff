"""The `condi` command."""

import click


@click.group()
@click.version_option(package_name="hsic-kernels")
def main() -> None:
    """Train out-of-distribution detectors by the Conditional-i method."""


@main.command()
@click.option("--epochs", type=click.IntRange(min=1), default=50, show_default=True)
@click.option(
    "--seeds", type=click.IntRange(min=1), default=3, show_default=True, help="Runs to average."
)
def demo(epochs: int, seeds: int) -> None:
    """Compare Conditional-i with plain training on digits, offline."""
    from condi.demo import run  # scikit-learn is slow to import, and --help has no use for it.

    run(epochs, seeds)
