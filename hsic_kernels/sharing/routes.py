"""The ways to share out a call. costs.py chooses between them.

All give each process the whole value. The gradient of a joined input is only that process's share:
the shares add up to the sum of all processes' gradients, as the gather's backward pass needs.
"""

import torch
from torch import Tensor

from hsic_kernels import backends
from hsic_kernels.backends import trust
from hsic_kernels.core import checks
from hsic_kernels.core.spec import PRECOMPUTED, Inputs, Spec, batch_shape, output_count, result_type
from hsic_kernels.engine import autograd
from hsic_kernels.engine.intercepted import as_tensor_sigma
from hsic_kernels.sharing import agreement, collectives, costs, covariances, tiles
from hsic_kernels.sharing.group import Group, Peers
from hsic_kernels.sharing.rows import Rows


def rows_of(spec: Spec, inputs: Inputs, peers: Peers, equal_shares: bool, paired: bool) -> Rows:
    x, y = inputs[:2]
    x, y = checks.as_tensor("x", x, y), checks.as_tensor("y", y, x)
    checks.check_devices(("x", "y"), x, y)
    settings = 2 * agreement.settings_of(spec, inputs) + paired
    return Rows({"x": x, "y": y}, peers, equal_shares, paired, settings)


def of_rows(spec: Spec, inputs: Inputs, group: Group, equal_shares: bool) -> Tensor:
    """HSIC or CKA of the global batch, from inputs that have this process's rows."""
    if PRECOMPUTED in (spec.kernel_x, spec.kernel_y):
        raise ValueError("a global batch joins rows, so it cannot take Precomputed()")
    if (peers := Peers.of(group)) is None:
        return autograd.evaluate(spec, inputs)
    rows = rows_of(spec, inputs, peers, equal_shares, paired=True)
    own, shares = inputs._replace(x=rows.own[0], y=rows.own[1]), rows.shares[0]
    if sum(shares) >= 2 and costs.choose(spec, own, peers.size, shares) == "covariances":
        return covariances.evaluate(spec, rows)
    x, y = rows.join()
    return of_joined(spec, inputs._replace(x=x, y=y), peers, compared=True)


def of_joined(spec: Spec, inputs: Inputs, peers: Peers, compared: bool = False) -> Tensor:
    """The same from inputs that are alike in all processes. `rows_of` has `compared` the specs."""
    route = costs.choose(spec, inputs, peers.size)
    if route == "tiles" and not torch.compiler.is_compiling():
        # A CUDA graph cannot ask the host whether float32 was enough.
        route = "whole" if trust.is_capturing(inputs.x.device) else route
    if route == "whole":
        return autograd.evaluate(spec, inputs)
    checks.check_call(spec, inputs)
    backends.check_name(spec.backend)
    if not (compared and inputs.sigma_x is None and inputs.sigma_y is None):
        inputs = _with_replicated_sigmas(spec, inputs, peers)
    if route == "members":
        return _by_members(spec, inputs, peers)
    if route == "classes":
        return _by_classes(spec, inputs, peers)
    return tiles.evaluate(spec, inputs, peers)


def _with_replicated_sigmas(spec: Spec, inputs: Inputs, peers: Peers) -> Inputs:
    x, y, *given = inputs
    sigmas = [as_tensor_sigma(sigma, x.device) for sigma in given]
    present = [sigma for sigma in sigmas if sigma is not None]
    together = torch.cat(present) if present else x.new_zeros(0, dtype=torch.float64)
    together = collectives.replicated(together, agreement.settings_of(spec, inputs), peers.name)
    start = 0
    for side, sigma in enumerate(sigmas):
        if sigma is not None:
            part, start = together[start : start + len(sigma)], start + len(sigma)
            sigmas[side] = part if sigma.requires_grad else part.detach()
    if not torch.compiler.is_compiling() and autograd.is_eager(tuple(sigmas)):
        checks.check_sigma_values(*sigmas)  # All of them, so that all processes raise.
    return Inputs(x, y, *sigmas)


def _by_members(spec: Spec, inputs: Inputs, peers: Peers) -> Tensor:
    shares = peers.split(output_count(spec.mode, inputs.x, inputs.y))
    some = list(inputs)
    for side in (0,) if spec.mode == "class_mean" else (0, 1):
        if batch_shape(some[side])[0] > 1:
            some[side] = some[side][peers.own(shares)]
        if some[2 + side] is not None and len(some[2 + side]) > 1:
            some[2 + side] = some[2 + side][peers.own(shares)]
    values = autograd.evaluate(spec, Inputs(*some))
    joined: Tensor = collectives.gather([values], shares, None, peers.name)[0]
    return joined


def _by_classes(spec: Spec, inputs: Inputs, peers: Peers) -> Tensor:
    """No class has a negative HSIC, so their sum is as accurate as they are."""
    q, bank, sigma_x, sigma_y = inputs
    some = bank[peers.own(peers.split(len(bank)))]
    part = autograd.evaluate(spec, Inputs(q, some, sigma_x, sigma_y)).double()
    total: Tensor = collectives.add_up(part * (len(some) / len(bank)), peers.name)
    return total.to(result_type(spec, q, bank))
