"""Prints the MiB that hsic and both of its gradients take beyond the inputs. For Linux.

It is a script because the peak must be read in a process that has done nothing else.
"""

import re
from pathlib import Path

import click
import torch

from hsic_kernels import hsic


def resident_mebibytes(field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024


@click.command(help=__doc__)
@click.option("--rows", default=50_000, show_default=True)
@click.option("--columns", default=16, show_default=True)
@click.option("--backend", default="auto", show_default=True)
def main(rows: int, columns: int, backend: str) -> None:
    torch.manual_seed(0)
    x, y = (torch.randn(rows, columns, requires_grad=True) for _ in range(2))
    before = resident_mebibytes("VmRSS")
    hsic(x, y, backend=backend).backward()
    print(f"{resident_mebibytes('VmHWM') - before:.1f}")


if __name__ == "__main__":
    main()
