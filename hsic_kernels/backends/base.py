"""What a back end implements."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from hsic_kernels.core import accuracy
from hsic_kernels.core.fixed_point import Bank
from hsic_kernels.core.functions import built_in
from hsic_kernels.core.layers import LayerProblem
from hsic_kernels.core.spec import GIVEN, LINEAR, PRECOMPUTED, Inputs, KernelSpec, Operand, Problem

if TYPE_CHECKING:
    from hsic_kernels.backends.layers import LayerProgram

BLOCK_STEP = 64
GRID = 5  # The bandwidths that a test of independence tries for each input.
# A tensor of `Program.workspace_bytes` bytes, or whatever `Program.new_workspace` returned.
Workspace = Any
# Of x, y, sigma_x and sigma_y, with None for each that the problem does not ask for.
Gradients = Sequence[Tensor | None]


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Makes every output and every scratch tensor, so that tests can poison them."""
    return like.new_empty(size=shape, dtype=dtype)  # By keyword, it is parsed a third faster.


def _meetings(first: "Strip", second: "Strip", permutation: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of the first strip that meet a row of the second, and those rows of the second."""
    partners = permutation[first.top :][: len(first.rows)] - second.top
    (found,) = ((partners >= 0) & (partners < len(second.rows))).nonzero(as_tuple=True)
    return found, partners[found]


def narrower_kernels(values: Tensor) -> Tensor:
    """(GRID, ...): values of a Gaussian kernel, and those at a half of its sigma, a quarter..."""
    kernels = values.new_empty(GRID, *values.shape)
    kernels[0] = values
    for wider, narrower in pairwise(kernels):
        torch.clamp(wider, min=1e-9, out=narrower).square_().square_()  # Denormals would be slow.
    return kernels


class Program(ABC):
    """A problem, compiled by a back end. It may run many times, and on several threads at once.

    It fills in contiguous outputs that the caller allocated and did not initialise. The inputs have
    the very shapes, strides and types of the problem's operands. A bandwidth that is not positive
    and finite must give NaN.

    With `problem.tiles`, the forward pass stops before finishing, and its output is the
    estimators.Sums of that range. The caller adds those of all ranges, finishes them, and writes
    the terms and the offsets into the workspace's Summary. The backward pass then gives the range's
    share of the gradients, and the shares add up to the whole. Nothing falls back on float64 by
    itself then: that is for the caller, by accuracy.judge_measured and Summary.needs_float64.
    """

    workspace_bytes: int

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def grad_dtype(self, x: Operand) -> torch.dtype:
        """The type in which it writes an operand's gradient. Autograd casts that if it must."""
        return self.problem.dtype

    def new_workspace(self, like: Tensor) -> Workspace:
        return allocate(like, (self.workspace_bytes,), torch.uint8)

    @abstractmethod
    def forward(self, inputs: Inputs, output: Tensor, workspace: Workspace) -> None:
        """Chooses the bandwidths, sums the tiles and finishes, in float64 again if it has to."""

    @abstractmethod
    def backward(
        self, inputs: Inputs, workspace: Workspace, grad_output: Tensor, gradients: Gradients
    ) -> None:
        """Writes the gradients of the sum of grad_output times output.

        `grad_output` is contiguous, and aligned to 16 bytes. A bandwidth's gradient is float64,
        with an entry for each member even if they share it. The workspace is left as it is.
        """


class Strip(NamedTuple):
    """Whole rows of an n x n matrix."""

    rows: Tensor  # (height, n), contiguous.
    top: int  # The number of the first row.


class Backend(ABC):
    # Whether it needs the numbers of each row to be adjacent, and a given matrix to be contiguous.
    needs_adjacent_columns = False
    # What a call by covariances costs whatever its size, in float32 multiply-adds.
    covariance_overhead = 3e6
    tile_cost = 1  # Of a multiply-add in its tiles, over one in float32.
    has_linear_route = False  # Whether it has `compile_layers`. If not, PyTorch's products serve.
    widest: float = math.inf  # The most columns that it takes.
    advice = ""  # It ends the warning that this back end has failed.

    @abstractmethod
    def obstacle(self, device: torch.device) -> str | None:
        """Why this back end cannot run on the device, or None if it can."""

    def risk(self, device: torch.device) -> str | None:
        """Why "auto" keeps it off a device on which it may run, or None."""
        return None

    @abstractmethod
    def describe(self) -> str:
        """A few words on how it runs here."""

    def knows(self, kernel: KernelSpec) -> bool:
        """Whether it has this very kernel. It is never asked for one that it does not have."""
        return kernel in (LINEAR, PRECOMPUTED, GIVEN) or built_in(kernel) is not None

    def is_emulated(self) -> bool:
        """Whether it runs only to be tested, far too slowly for "auto" to take it."""
        return False

    def needs_one_type(self, mode: str) -> bool:
        """Whether x and y must have the same type."""
        return False

    def limits(self, problem: Problem) -> accuracy.Limits | None:
        """What the sums of a float32 problem are judged by, or None if its entries are float64."""
        return accuracy.FLOAT32

    @abstractmethod
    def compile(self, problem: Problem) -> Program:
        """Does all the work that does not depend on the data."""

    def compile_layers(self, problem: LayerProblem) -> "LayerProgram | None":
        return None

    @abstractmethod
    def gram_block(
        self, problem: Problem, inputs: Inputs, rows: slice, cols: slice, block: Tensor
    ) -> None:
        """Writes K[rows, cols] for a "centered_gram" problem with one member and a tensor sigma.

        K is the Gram matrix up to what centring removes: the one that Summary.offsets centres.
        The slices start at multiples of BLOCK_STEP, and stop at one or at n. They are equal, or
        `rows` comes wholly before `cols`.
        """

    def add_permuted_products(
        self, first: Strip, second: Strip, permutations: Tensor, totals: Tensor
    ) -> None:
        """For each row p of int32 `permutations`, adds to its float64 total the sum of
        K[i, j] L[p[i], p[j]] over all j <= i with i in the `first` strip and p[i] in the `second`.
        The strips are float64 too.
        """
        lower = first.rows.tril(first.top)
        for total, permutation in zip(totals, permutations, strict=True):
            found, partners = _meetings(first, second, permutation)
            met = second.rows.index_select(0, partners).index_select(1, permutation)
            total += torch.dot(lower[found].flatten(), met.flatten())

    def add_permuted_grid(
        self, first: Strip, second: Strip, means: Tensor, permutations: Tensor, totals: Tensor
    ) -> None:
        """The same over j < i, into (GRID, GRID) totals: for each pair of the `narrower_kernels` of
        two float32 strips, less their `means`, (2, GRID).
        """
        n = permutations.shape[1]
        columns = torch.arange(n, device=totals.device)
        step = max((1 << (17 if totals.is_cpu else 23)) // n, 1)
        for top in range(0, len(first.rows), step):
            some = Strip(first.rows[top : top + step], first.top + top)
            end = some.top + len(some.rows)
            lower = (narrower_kernels(some.rows[:, :end]) - means[0, :, None, None]).double()
            lower *= columns[:end] < columns[some.top : end, None]
            for total, permutation in zip(totals, permutations, strict=True):
                found, partners = _meetings(some, second, permutation)
                met = second.rows.index_select(0, partners).index_select(1, permutation[:end])
                met = (narrower_kernels(met) - means[1, :, None, None]).double()
                meeting = lower if len(found) == len(some.rows) else lower[:, found]
                total += meeting.flatten(1) @ met.flatten(1).T

    @abstractmethod
    def bank_rebuild(self, bank: Bank) -> None:
        """Writes the fixed-point sum, from the queue."""

    @abstractmethod
    def bank_enqueue(self, bank: Bank, cursor: Tensor, rows: Tensor, labels: Tensor) -> None:
        """Puts the finite rows into the queue, and updates the cursor and the sum, if there is one.

        `rows` has the queue's type, `labels` is int64, and both are contiguous. If a label is out
        of range, nothing changes. The cursor may hold anything, and counts modulo n.
        """

    @abstractmethod
    def bank_mean(self, bank: Bank, matrix: Tensor) -> None:
        """Writes the centred mean Gram matrix of as many first slots as float64 `matrix` has."""
