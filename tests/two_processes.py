"""What each of two processes does under torchrun. test_distributed.py does the same on one."""

import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from helpers import randn, random_labels
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from condi import ConditionalILoss
from hsic_kernels import IMQ, Gaussian, HSICLoss, Linear, StreamingCKA, compare_models, gather_rows

# Of the 11 inliers and the 19 outliers of each step, how many the first process has.
SHARES = [(5, 9), (2, 16), (0, 19), (11, 1)]


def learned():
    return IMQ(nn.Parameter(torch.tensor(2.0)))


def conditional(*arguments, **options):
    return ConditionalILoss(3, 4, 8, *arguments, **options)


LOSSES = {
    "all classes": lambda: conditional(Gaussian(2.0)),
    "sampled": lambda: conditional(Linear(), 2),
    "learned": lambda: conditional(learned()),
    "compiled": lambda: conditional(Gaussian(2.0)),
    "hsic": lambda: HSICLoss(Gaussian(), learned(), unbiased=True, global_batch=True),
}


class Model(nn.Module):
    def __init__(self, criterion):
        super().__init__()
        self.encoder, self.criterion = nn.Sequential(nn.Linear(6, 4), nn.Tanh()), criterion
        self.encoder[0].weight.data, self.encoder[0].bias.data = randn(4, 6), randn(4)

    def forward(self, inliers, labels, outliers):
        z, q = self.encoder(inliers.nan_to_num()) + 0 * inliers[:, :1], self.encoder(outliers)
        if isinstance(self.criterion, HSICLoss):
            return self.criterion(q, q[:, 0] * outliers[:, 0])
        loss = self.criterion(q)
        self.criterion.enqueue(z, labels)
        return loss


def train(model, rank=None):
    """Returns each step's loss and gradients."""
    optimizer, results = torch.optim.SGD(model.parameters(), 0.5), []
    for step, (first_inliers, first_outliers) in enumerate(SHARES):
        batch = randn(11, 6, seed=step + 1), random_labels(11, 3, step), randn(19, 6, seed=step + 9)
        batch[0][3, 0] = torch.nan if step == 1 else 0
        if rank is not None:
            cuts = first_inliers, first_inliers, first_outliers
            batch = [x.tensor_split([cut])[rank] for x, cut in zip(batch, cuts, strict=True)]
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        results.append([loss.detach(), *(p.grad.clone() for p in model.parameters())])
        optimizer.step()
    return results


def error_of(call):
    try:
        call()
    except ValueError as error:
        return str(error)


def second_derivative(x):
    (slope,) = torch.autograd.grad(gather_rows(x).sum() ** 3, x, create_graph=True)
    return torch.autograd.grad(slope.sum(), x)[0]


def streaming(rank, alone):
    """The first process has two batches of three. Then the second has none."""
    batches, metric, lopsided = randn(3, 8, 4)[rank::2], StreamingCKA(), StreamingCKA()
    for x in batches:
        metric.update([x, x.relu()])
    if rank == 0:
        lopsided.load_state_dict(metric.state_dict())
    relu = torch.nn.Sequential(torch.nn.Hardtanh(-9, 9), torch.nn.ReLU())
    return {
        "all": metric.compute(all_processes=True),
        "own": metric.compute(all_processes=True, process_group=alone),
        "first": lopsided.compute(all_processes=True),
        "models": compare_models(relu, relu, list(batches), all_processes=True).matrix,
        "layers": compare_models(relu, relu, [batches[0]] * rank, all_processes=True).layers_x,
    }


def work(rank, early):
    found = {"early": (early(randn(4, 4, seed=rank)), early.state_dict())}
    for name, build in LOSSES.items():
        torch.manual_seed(rank)
        model = Model(build())
        start = {key: x.clone() for key, x in model.criterion.state_dict().items()}
        parallel = DistributedDataParallel(model)
        compiled = name == "compiled"
        with (
            nullcontext()
            if compiled
            else mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as spy
        ):
            steps = train(
                torch.compile(parallel, backend="aot_eager") if compiled else parallel, rank
            )
        found[name] = {
            "start": start,
            "steps": steps,
            "end": model.criterion.state_dict(),
            "broadcasts": spy and spy.call_count,
            "bytes for DDP": sum(x.nbytes for x in parallel.modules_buffers),
        }

    own, labels = randn(8, 4, seed=rank + 1), torch.full((8,), rank)
    local, apart = conditional(Linear(), global_batch=False), conditional(Linear(), shared=False)
    local.enqueue(own, labels)
    found["local"] = local(own), local.queue
    if rank == 0:  # The other process takes no part, so a collective would hang.
        apart.enqueue(own, labels)
        found["apart"] = apart(own), apart.queue, HSICLoss()(own, own)
    alone = [dist.new_group([member]) for member in (0, 1)][rank]
    found["group"] = HSICLoss(global_batch=True, process_group=alone)(own, own)

    before = local.queue.clone()
    found["errors"] = [
        error_of(lambda: local.enqueue(own, labels * 3)),
        error_of(lambda: gather_rows(own[:, rank:])),
        error_of(lambda: gather_rows(own.double() if rank else own)),
        error_of(lambda: gather_rows(own.clone().requires_grad_(bool(rank)))),
    ]
    found["whole"] = torch.equal(local.queue, before)
    found["gathered"] = [
        gather_rows(x)
        for x in (own[: 2 + rank, 0] > 0, own.view(2, 4, 4)[:, rank:].bfloat16(), labels[:0])
    ]
    found["streaming"] = streaming(rank, alone)
    found["second"] = second_derivative(torch.ones(1 + rank, requires_grad=True))
    return found


if __name__ == "__main__":
    torch.seed()  # This one is built before the processes know of each other, and so differs.
    built_early = conditional(Gaussian(2.0), 1)
    dist.init_process_group("gloo")
    torch.save(work(dist.get_rank(), built_early), Path(sys.argv[1], f"{dist.get_rank()}.pt"))
    dist.destroy_process_group()
