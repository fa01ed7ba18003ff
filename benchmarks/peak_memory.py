"""Prints the MiB that a call takes beyond its inputs, with both gradients if it has any. For Linux.

It is a script because the peak must be read in a process that has done nothing else.
"""

import re
from functools import partial
from pathlib import Path

import click
import torch

from hsic_kernels import cka, hsic, independence_test, mmd, pairwise_cka

TASKS = {
    "hsic": lambda x, y, **options: hsic(x, y, **options).backward(),
    "cka": lambda x, y, **options: cka(x, y, unbiased=True, **options).backward(),
    "mmd": lambda x, y, **options: mmd(x, y, **options).backward(),
    "pairwise": lambda x, y, **options: pairwise_cka([x, y], **options),
    "gamma": partial(independence_test, method="gamma"),
    "permutation": partial(independence_test, permutations=3),
}


def resident_mebibytes(field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024


@click.command(help=__doc__)
@click.option("--rows", default=50_000, show_default=True)
@click.option("--columns", default=16, show_default=True)
@click.option("--backend", default="auto", show_default=True)
@click.option("--task", default="hsic", show_default=True, type=click.Choice(list(TASKS)))
def main(rows: int, columns: int, backend: str, task: str) -> None:
    torch.manual_seed(0)
    x, y = (torch.randn(rows, columns, requires_grad=True) for _ in range(2))
    before = resident_mebibytes("VmRSS")
    TASKS[task](x, y, backend=backend)
    print(f"{resident_mebibytes('VmHWM') - before:.1f}")


if __name__ == "__main__":
    main()
