"""What each of four gloo processes does, in groups of 2, 3 and 4. test_sharing.py judges it.

`main` takes a folder for the results, a back end of torch.compile, and those of this project. It
forks, so that torch is imported once.
"""

import copy
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import hard_inputs
import torch
import torch._dynamo
import torch.distributed as dist
from helpers import randn, random_labels
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import condi.loss
import hsic_kernels
from benchmarks.routes import taking
from condi import ConditionalILoss
from hsic_kernels import (
    IMQ,
    Delta,
    Distance,
    Gaussian,
    HSICLoss,
    Linear,
    Matern,
    Radial,
    cka,
    gather_rows,
    hsic,
    mmd,
)
from hsic_kernels.backends.native.cpu import CppProgram
from hsic_kernels.engine import intercepted
from hsic_kernels.engine.fallback import BackendRetired
from hsic_kernels.sharing import costs, ranges, tiles

SIZES = 2, 3, 4
TIMEOUT = 900  # Of a collective, in seconds.
# Where the rows are cut between the processes, as fractions. Some shares are empty.
CUTS = {2: [0.5], 3: [0.3, 0.3], 4: [0.0, 0.1, 0.7]}


@dataclass(frozen=True)
class RationalQuadratic(Radial):
    alpha: float = 2.0

    def value(self, s):
        return (1 + s / (2 * self.alpha)) ** -self.alpha


class Case(NamedTuple):
    function: str
    route: str
    x: torch.Tensor
    y: torch.Tensor
    kernel: Callable = Gaussian  # It is given `sigma`, if there is one.
    sigma: torch.Tensor | None = None
    kernel_y: object = None
    unbiased: bool = False
    passes: int = 1  # Over a range of tiles, on a back end that has float32.

    def run(self, module, x, y, weight=1.0, **options):
        """Returns the value, and the gradients of x, y and sigma times `weight`."""
        leaves = [t.clone().requires_grad_(t.is_floating_point()) for t in (x, y)]
        sigmas = [] if self.sigma is None else [self.sigma.clone().requires_grad_()]
        kernels = [self.kernel(*sigmas), *[self.kernel_y] * (self.kernel_y is not None)]
        value = getattr(module, self.function)(*leaves, *kernels, unbiased=self.unbiased, **options)
        if value.requires_grad:
            value.backward(weight * randn(*value.shape, seed=99).to(value))
        return [value.detach(), *(t.grad for t in leaves + sigmas)]


def _cases():
    x, y, _ = hard_inputs.pair(hard_inputs.ordinary, 200, 6)
    far = hard_inputs.pair(hard_inputs.far_clusters, 200, 6)[:2]
    wild = hard_inputs.pair(hard_inputs.collapsed_with_one_wild_row, 200, 6)[:2]
    sigma, batch = torch.tensor(3.0), x + randn(3, 200, 6)
    labels = (x[:, 0] > 0).long()
    wide = randn(200, 70, seed=3)
    noisy = labels + (y[:, 1] > 1)
    hot = torch.eye(2)[labels]
    # Orthogonal to x but for a remainder, so the value is far below its terms.
    line, noise = x[:, 0] - x[:, 0].mean(), randn(200, seed=5)
    apart = [noise - (line @ noise / (line @ line) - rest) * line for rest in (1e-2, 1e-5)]
    constant = torch.cat([x + 1e4, torch.full((200, 1), 0.1)], 1)
    return {
        "median rule": Case("hsic", "tiles", x, y),
        "learned sigma": Case("hsic", "tiles", x, y[:, :2], IMQ, sigma, Linear(), True),
        "float64": Case("hsic", "tiles", x.double(), y),
        "bfloat16": Case("hsic", "tiles", x.bfloat16(), y.bfloat16()),
        "far clusters": Case("hsic", "tiles", *far, partial(Gaussian, 3.0)),
        "doubted value": Case("hsic", "tiles", line, apart[0], Linear, passes=2),
        "doubted gradients": Case("hsic", "tiles", line, apart[1], Linear, passes=2),
        "ties": Case("hsic", "tiles", hot, hot + 1e-3 * y[:, :2], passes=2),
        "time stamps": Case("hsic", "tiles", x, 10**9 + (9 * y[:, 0]).long(), passes=2),
        "fewer tiles than processes": Case("hsic", "tiles", x[:30], y[:30]),
        "batch by tiles": Case("hsic", "tiles", batch, y, IMQ, torch.tensor([3.0])),
        "labels": Case("hsic", "tiles", x, 2**60 + labels, kernel_y=Delta()),
        "labels, in float64": Case("hsic", "tiles", hot, 2**60 + noisy, kernel_y=Delta(), passes=2),
        "two sets of labels": Case("cka", "tiles", labels, 2**60 + noisy, Delta),
        "matern": Case("hsic", "tiles", x, y, partial(Matern, scales=(0.5, 2))),
        "distance": Case("cka", "tiles", x, y, Distance, unbiased=True),
        "a user's kernel": Case("hsic", "tiles", x, y, RationalQuadratic),
        "cka": Case("cka", "tiles", x, y, IMQ, sigma),
        "unbiased cka": Case("cka", "tiles", x, y, unbiased=True),
        "cka of a wild row": Case(
            "cka", "tiles", *wild, partial(IMQ, 3.0), unbiased=True, passes=2
        ),
        "mmd": Case("mmd", "tiles", x[:130], y[:90] + 0.5),
        "mmd near zero": Case("mmd", "tiles", wide, wide + 0.03 * randn(200, 70, seed=4), passes=2),
        "unbiased mmd": Case("mmd", "tiles", x[:130], y[:90] + 0.5, IMQ, sigma, unbiased=True),
        "members": Case("hsic", "members", batch[:, :40], y[:40], IMQ, sigma),
        "members' sigmas": Case("cka", "members", batch, batch.sin(), IMQ, 3 + randn(3) / 4),
        "covariances": Case("cka", "covariances", constant, y, Linear),
        "covariances of a batch": Case("hsic", "covariances", batch, labels, Linear),
        "medians of a batch": Case("cka", "tiles", batch, batch.sin()),
        "one median": Case("hsic", "tiles", x, y, kernel_y=Linear()),
        "whole": Case("hsic", "whole", x[:40], y[:40], IMQ, sigma),
    }


CASES = _cases()
# Of so many rows, the median rule looks at a sample.
SAMPLED = Case("hsic", "tiles", *hard_inputs.pair(hard_inputs.ordinary, 4300, 3)[:2])
LOSSES = {
    # The options, the number of outliers, and the route.
    "chunks": ({"keep_sum": True}, 3 * 70 + 9, "members"),
    "classes": ({"kernel": Gaussian()}, 70 + 9, "classes"),
    "tiles of the kept sum": ({"keep_sum": True}, 70, "tiles"),
    "tiles of sampled classes": ({"classes_per_step": 2}, 2 * 70, "tiles"),
    "tiles under the median rule": ({"kernel": Gaussian()}, 70, "tiles"),
    "learned sigma": ({"kernel": IMQ(nn.Parameter(torch.tensor(2.0)))}, 70, "classes"),
    "hsic": (None, 140, "tiles"),
}
# With the number of outliers. Of the last, each of two processes has a whole chunk.
COMPILED = {"hsic": 140, "chunks": 3 * 70, "tiles of the kept sum": 2 * 70}


def backends_for(size, backends):
    """The others are slower than cpp, and get one size."""
    return [name for name in backends if name == "cpp" or size == 3]


def share_of(x, size, rank):
    axis = 1 if x.dim() == 3 else 0
    return x.tensor_split([round(cut * x.shape[axis]) for cut in CUTS[size]], axis)[rank]


def run_case(case, group, backend):
    size, rank = group.size(), group.rank()
    x, y = (share_of(t, size, rank) for t in (case.x, case.y))
    options = {"global_batch": True, "process_group": group, "backend": backend}
    if case.kernel is RationalQuadratic:
        options["backend"] = "auto"
    with taking(case.route) as taken, mock.patch.object(ranges, "Pass", wraps=ranges.Pass) as spy:
        results = case.run(hsic_kernels, x, y, 1 + rank, **options)
    return {"results": results, "route": taken[-1], "passes": spy.call_count}


class Model(nn.Module):
    def __init__(self, name, **options):
        super().__init__()
        self.weight, settings = nn.Parameter(randn(6, 4)), copy.deepcopy(LOSSES[name][0])
        if settings is None:
            learned = IMQ(nn.Parameter(torch.tensor(2.0)))
            self.criterion = HSICLoss(Gaussian(), learned, global_batch=True, **options)
        else:
            settings = {"kernel": Gaussian(2.0)} | settings | options
            self.criterion = ConditionalILoss(5, 4, 70, seed=0, **settings)

    def forward(self, inliers, labels, outliers):
        q = (outliers @ self.weight).tanh()
        if isinstance(self.criterion, HSICLoss):
            return self.criterion(q, q[:, 0] * outliers[:, 0])
        loss = self.criterion(q)
        self.criterion.enqueue(inliers @ self.weight, labels)
        return loss


def train(model, rows, cut=lambda x: x):
    """Returns each step's loss and gradients."""
    results = []
    for step in range(2):
        batch = (
            randn(12, 6, seed=step + 1),
            random_labels(12, 5, step),
            randn(rows, 6, seed=step + 9),
        )
        loss = model(*map(cut, batch))
        loss.backward()
        results += [loss.detach(), *(p.grad for p in model.parameters())]
        for parameter in model.parameters():
            parameter.data -= parameter.grad
        model.zero_grad()
    return results


def run_loss(name, group):
    _, rows, route = LOSSES[name]
    model = DistributedDataParallel(Model(name, process_group=group), process_group=group)
    with taking(route) as taken:
        results = train(model, rows, partial(share_of, size=group.size(), rank=group.rank()))
    return {"results": results, "route": taken[0]}


def own_chunks(rank):
    """The processes have 0, 1, 2 and 1 chunks, and then one has a row too many."""
    found = {}
    for rows in 280, 281:
        spying = mock.patch.object(condi.loss, "gather_rows", wraps=gather_rows)
        model = DistributedDataParallel(Model("chunks"))
        with mock.patch.object(condi.loss, "_WORTH_ASKING", 0), spying as spy:
            results = train(model, rows, lambda x: x.tensor_split([0, 70, 210])[rank])
        found[rows] = results, max(call.args[0].dim() for call in spy.call_args_list)
    return found


def outcome(call):
    try:
        call()
    except (ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"


def faults(rank):
    """In each, the last process alone is at fault. What comes after shows that all are in step."""
    x, odd, found = randn(40, 4, seed=rank), rank == 3, {}
    wide, bank = x[:, : 4 - odd], ConditionalILoss(3, 4, 8, Linear())
    joined, promised = partial(hsic, global_batch=True), {"equal_shares": True}
    calls = {
        "width": lambda: joined(x, wide),
        "width, promised": lambda: joined(x, wide, **promised),
        "width for cka": lambda: cka(wide, x, global_batch=True),
        "width for mmd": lambda: mmd(x, wide, global_batch=True),
        "width of outliers": lambda: bank(wide),
        "width of inliers": lambda: bank.enqueue(wide, random_labels(40, 3)),
        "labels": lambda: bank.enqueue(x, random_labels(40 - odd, 3)),
        "rows": lambda: joined(x, x[odd:]),
        "rows, promised": lambda: joined(x, x[odd:], **promised),
        "broken promise": lambda: gather_rows(x[odd:], **promised),
        "dimensions": lambda: joined(x.view(40, 2, 2, 1) if odd else x, x, **promised),
        "another call": lambda: gather_rows(x) if odd else joined(x, x),
        "sigma": lambda: joined(x, x, Gaussian(1.0 + odd)),
        "estimator": lambda: joined(x, x, unbiased=odd),
    }
    with taking("tiles"):
        found = {name: outcome(call) for name, call in calls.items()}
        failing = mock.patch.object(CppProgram, "forward", side_effect=RuntimeError("no memory"))
        with failing if odd else nullcontext():
            found["failure"] = outcome(lambda: joined(x, x))
    return found


def unlike_back_ends(rank):
    case, found = CASES["learned sigma"], {}
    retired = mock.patch.object(CppProgram, "forward", autospec=True)
    original = CppProgram.forward

    def forward(program, *rest):
        if program.problem.tiles and rank == 1:
            raise BackendRetired
        original(program, *rest)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found["other"] = run_case(case, dist.group.WORLD, "torch" if rank == 1 else "cpp")
        with retired as stand_in:
            stand_in.side_effect = forward
            found["retired"] = run_case(case, dist.group.WORLD, "cpp")
    return found | {"warnings": [str(warning.message) for warning in caught]}


def penalised(function, x, y):
    """The gradient of the value plus the gradient's squared norm."""
    x = x.double().requires_grad_()
    value = function(x, y)
    (slope,) = torch.autograd.grad(value, x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)[0]


def under_pytorch(group, compiler):
    """With equal shares, in two processes."""
    rank, case, found = group.rank(), CASES["median rule"], {}
    options = {"global_batch": True, "process_group": group, "equal_shares": True}
    x, y = (t.chunk(2)[rank] for t in (case.x, case.y))
    for route, kernel in ("tiles", IMQ(3.0)), ("covariances", Linear()):
        with taking(route):
            found[route] = penalised(partial(cka, kernel=kernel, **options), x, y)

    def gradient(function):
        function(leaf := x.clone().requires_grad_(), y).backward()
        return leaf.grad

    loss = partial(hsic, **options)
    with taking("tiles"):
        found["eager"] = gradient(loss)
        found["checkpoint"] = gradient(partial(checkpoint, loss, use_reentrant=False))
        with mock.patch.object(intercepted, "capacity_for", return_value=8 - tiles._EXTRA):
            found["no room"] = gradient(partial(checkpoint, loss, use_reentrant=False))
        with torch.inference_mode():
            found["inference"] = loss(x, y).clone()

    # Free exchanges make sharing pay at any size, with no stand-in for the compiler to trace.
    with mock.patch.object(costs, "CPU", costs.CPU._replace(exchange=0, byte=0)):
        for name, rows in COMPILED.items():
            model = Model(name, process_group=group, equal_shares=True)
            getattr(model.criterion, "synchronize", lambda: None)()
            compiled = torch.compile(model, backend=compiler, fullgraph=True)
            parallel = DistributedDataParallel(compiled, process_group=group)
            with mock.patch.object(ranges, "Pass", wraps=ranges.Pass) as spy:
                results = train(parallel, rows, lambda t: t.chunk(2)[rank])
            found[f"compiled {name}"] = {"results": results, "passes": spy.call_count}
    return found


def after_a_death(rank):
    """The last process dies in the middle of its range."""
    x = randn(40, 4)
    dying = mock.patch.object(CppProgram, "forward", side_effect=lambda *_: os._exit(0))
    with taking("tiles"), dying if rank == 3 else nullcontext():
        return outcome(lambda: hsic(x, x, global_batch=True))


def work(rank, folder, compiler, backends):
    torch.set_num_threads(1)
    meeting, timeout = (folder / "meeting").as_uri(), timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", meeting, timeout, max(SIZES), rank)
    # The smaller groups have the last processes, so that a rank in one is not the global rank.
    groups = {size: dist.new_group(list(range(4 - size, 4)), timeout) for size in SIZES}
    found = {"outside": outcome(lambda: gather_rows(randn(2), groups[3]))}
    for size, group in groups.items():
        if rank < 4 - size:
            continue
        for backend in backends_for(size, backends):
            for name, case in CASES.items():
                found[size, backend, name] = run_case(case, group, backend)
        found[size, "again"] = run_case(CASES["median rule"], group, backends[0])
        for name in LOSSES:
            found[size, name] = run_loss(name, group)
    found["own chunks"] = own_chunks(rank)
    found["sampled"] = run_case(SAMPLED, groups[4], "cpp")
    for route in "tiles", "covariances":
        flat = Case(
            "cka", route, torch.full((200, 3), 0.1, dtype=torch.float64), randn(200), Linear
        )
        found["constant", route] = run_case(flat, groups[4], "cpp")
    found |= {"faults": faults(rank), "unlike": unlike_back_ends(rank)}
    if rank >= 2:
        found["pytorch"] = under_pytorch(groups[2], compiler)
    torch.save(found, folder / f"{rank}.pt")
    dist.barrier()
    torch.save(after_a_death(rank), folder / f"death-{rank}.pt")
    os._exit(0)  # The groups cannot be shut down in order now.


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    folder, compiler, *backends = sys.argv[1:]
    fork = multiprocessing.get_context("fork")
    arguments = Path(folder), compiler, backends
    processes = [fork.Process(target=work, args=(rank, *arguments)) for rank in range(max(SIZES))]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
