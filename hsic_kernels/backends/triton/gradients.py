"""Records the backward pass, which HSIC and Gram matrices share."""

from typing import NamedTuple

import torch

from hsic_kernels.backends.triton.inputs import GRAD, GRAD_SIGMA, SLOTS, Context, Side
from hsic_kernels.backends.triton.kernels.arguments import hide
from hsic_kernels.backends.triton.kernels.gather import Result, add_through_sigma, gather
from hsic_kernels.backends.triton.kernels.pull import Job, pull
from hsic_kernels.backends.triton.kernels.weights import Terms
from hsic_kernels.backends.triton.launch import Argument, Pointer, Recording
from hsic_kernels.backends.triton.layout import divide_up, padded, share_of
from hsic_kernels.backends.triton.settings import Tiling, with_own_term
from hsic_kernels.core.bandwidth import MOST_ROWS
from hsic_kernels.core.estimators import Estimator


class Request(NamedTuple):
    own: Side
    terms: Terms
    exact_terms: Terms  # The same G, with nothing from the forward pass's float32 tiles.
    computed: int  # The terms that take a matrix product, and so are worth sharing out.


def _needs_sigma(side: Side) -> bool:
    return side.operand.needs_sigma_grad or side.slopes is not None


def _job(
    to: Recording, context: Context, request: Request, tiling: Tiling, columns: range
) -> tuple[Job, int]:
    own, terms, _, computed = request
    x, settings = own.operand, context.settings
    members, n, d = x.shape
    strips, numbers = divide_up(n, tiling.rows), members * n * padded(d)
    room = max(min(settings.programs // (members * strips), settings.budget // (4 * numbers)), 1)
    walks = min(room, divide_up(len(columns), tiling.cols))
    shares = min(room // walks, computed)
    splits = walks * shares
    pulled: Pointer
    if not tiling.halves or not x.needs_grad:
        pulled = own.headers  # Never read.
    elif splits == 1 and d == padded(d):
        pulled = Argument(GRAD + own.number, torch.float32)
    else:
        pulled = to.scratch.take(torch.float32, splits * numbers)
    sums = to.scratch.take(torch.float64, splits * members * 2 * n if tiling.halves else 1)
    sizes = hide(members, walks, shares, x.needs_grad, _needs_sigma(own))
    return Job(own.input, terms, pulled, sums, *sizes), splits * members * strips


def _result(to: Recording, context: Context, own: Side, job: Job) -> tuple[Result, int]:
    (members, n, d), settings = own.operand.shape, context.settings
    height = settings.exact.rows
    programs = min(members * divide_up(n, height), 8 * settings.programs)
    sigma = to.scratch.take(torch.float64, members * n) if _needs_sigma(own) else job.sums_at
    rows: Pointer = Argument(GRAD + own.number, context.problem.dtype)
    if not own.operand.needs_grad:
        return Result(
            job, to.scratch.take(context.problem.dtype, 1), sigma, sigma, *hide(programs)
        ), programs
    if own.slopes is not None:  # The part through sigma is added before any rounding.
        rows = to.scratch.take(torch.float64, members * n * d)
    room = min(programs, max(settings.budget // (8 * height * d), 1))
    exact = to.scratch.take(torch.float64, room * height * d)
    return Result(job, rows, sigma, exact, *hide(room)), programs


def compute(to: Recording, context: Context, requests: list[Request]) -> None:
    problem, settings, halves = context.problem, context.settings, context.halves
    tiling = settings.products(halves).backward if halves else settings.exact
    exact, together = settings.exact, settings.together
    if problem.mode == "cka":
        tiling, exact, together = with_own_term(tiling), with_own_term(exact), False
    # Each row walks along the whole matrix, so a range of tiles is a range of columns.
    columns = share_of(problem, problem.n, max(tiling.cols, exact.cols))
    if not columns:
        for own in (request.own for request in requests):
            for block, needed in (
                (GRAD, own.operand.needs_grad),
                (GRAD_SIGMA, own.operand.needs_sigma_grad),
            ):
                if needed:
                    to.call(torch.Tensor.zero_, Argument(block + own.number, problem.dtype))
        return
    estimator = Estimator.of(problem.n, problem.unbiased)
    span = tuple(hide(columns.start, columns.stop)) if problem.tiles else None
    shared = context.summary.needs_float64, problem.n, span
    options = int(estimator.diagonal), int(problem.mode != "gram")
    jobs = [_job(to, context, request, tiling, columns) for request in requests]
    if halves:
        for some in [jobs] if together else [[job] for job in jobs]:
            to.launch_jobs(pull, some, tiling, *shared, *options)
    results = [
        _result(to, context, request.own, job._replace(terms=request.exact_terms))
        for request, (job, _) in zip(requests, jobs, strict=True)
    ]
    scale = estimator.scale if problem.is_hsic else 1.0
    to.launch_jobs(gather, results, exact, *shared, *options, scale, halves)
    for request, (result, _) in zip(requests, results, strict=True):
        if _needs_sigma(request.own):
            through_sigma(to, context, request.own, result.sigma_at, problem.n, result.rows_at)


def through_sigma(
    to: Recording, context: Context, own: Side, parts: Pointer, count: int, rest: Pointer | None
) -> None:
    """Adds up the `count` parts of each member's dloss/dsigma. Under the median rule it multiplies
    that into the slopes, and adds the `rest` of the gradient."""
    (members, n, d), tiling = own.operand.shape, context.settings.exact
    if own.slopes is None:
        shares, rest, slots = 1, None, None
        gradient = Argument(GRAD_SIGMA + own.number, torch.float64)
    else:
        shares = min(divide_up(n, tiling.rows), divide_up(8 * context.settings.programs, members))
        slots = Argument(SLOTS + own.number, torch.int32) if n > MOST_ROWS else None
        gradient = Argument(GRAD + own.number, context.problem.dtype)
    to.launch(
        *(add_through_sigma, members * shares, tiling),
        *(parts, rest, own.slopes, slots, gradient, count, shares, n, min(n, MOST_ROWS), d),
    )
