import os
import subprocess
import sys
from functools import partial
from unittest import mock

import torch

import hsic_kernels
from hsic_kernels import IMQ, Gaussian, Linear, reference
from hsic_kernels.backends import BACKENDS, base
from hsic_kernels.backends.workspace import Summary
from hsic_kernels.core.spec import Inputs, Spec
from hsic_kernels.engine import plan

# The accuracy contract, for values and for gradients.
TOLERANCES = {torch.float32: (1e-5, 1e-4), torch.float64: (1e-10, 1e-9)}
BFLOAT16_VALUE = 2e-3

KERNELS = {
    "gaussian": Gaussian,
    "imq": IMQ,
    "linear": lambda sigma: Linear(),
    "median": lambda sigma: Gaussian(),
}


def use_backend(monkeypatch, name, backend):
    monkeypatch.setitem(BACKENDS, name, backend)
    plan.CACHE.clear()


def spy_on_problems(monkeypatch, name):
    """Returns the list of the problems that a back end is given from now on."""
    problems, original = [], BACKENDS[name].compile
    monkeypatch.setattr(BACKENDS[name], "compile", lambda p: problems.append(p) or original(p))
    plan.CACHE.clear()
    return problems


def run_forward(plan, inputs):
    """Returns the output, the workspace, and the three parts of its summary."""
    workspace = base.allocate(inputs.x, (plan.program.workspace_bytes,), torch.uint8)
    output = plan.forward(inputs, workspace)
    return output, workspace, *(region.view(workspace) for region in Summary.of(plan.problem))


def takes_float64(mode, x, y, kernel, backend, unbiased=False):
    """Whether the gradient of x would."""
    spec = Spec(mode, kernel.spec, kernel.spec, unbiased, backend)
    inputs = Inputs(x, y, kernel.sigma, kernel.sigma)
    return bool(run_forward(plan.Plan(spec, inputs, (True, False, False, False), True), inputs)[2])


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def assert_close(got, expected, tolerance, scale=None):
    """Relative, in norm. It fails on NaN, and where `expected` is too small to prove anything."""
    assert got.shape == expected.shape
    scale = expected.double().norm() if scale is None else scale
    assert scale > 1e-30
    error = float(((got.double() - expected.double()).norm() / scale).detach())
    assert error <= tolerance


def value_and_gradients(function, inputs, needs=None):
    """Sums the result with fixed, uneven weights. Keeps the strides of the inputs."""
    needs = needs or [x.is_floating_point() for x in inputs]
    leaves = [x.detach().requires_grad_(need) for x, need in zip(inputs, needs, strict=True)]
    value = function(*leaves)
    weights = randn(*value.shape, seed=99).to(value)
    wanted = [x for x in leaves if x.requires_grad]
    return value.detach(), torch.autograd.grad(value, wanted, weights) if wanted else ()


_exact = {}


def exact(name, inputs, needs, options):
    """The reference's answer, and the size that values are judged against. The variants of the
    back ends ask the same question, so answers are remembered."""
    doubles = [x.double() for x in inputs]
    key = name, *((x.shape, hash(x.numpy().tobytes())) for x in doubles), str(needs), str(options)
    if key not in _exact:
        function = getattr(reference, name)
        value, gradients = value_and_gradients(lambda *x: function(*x, **options), doubles, needs)
        size = value.abs()
        if options.get("unbiased"):
            size = size.maximum(function(*doubles, **options | {"unbiased": False}))
        _exact[key] = value, gradients, size
    return _exact[key]


def assert_matches_reference(name, inputs, backend, needs=None, **options):
    """Holds hsic_kernels.<name>(*inputs, **options) and its gradients to the contract."""
    needs = needs or [x.is_floating_point() for x in inputs]
    function = getattr(hsic_kernels, name)
    value, gradients = value_and_gradients(
        lambda *x: function(*x, backend=backend, **options), inputs, needs
    )
    expected, expected_gradients, size = exact(name, inputs, needs, options)
    value_tolerance, gradient_tolerance = TOLERANCES[value.dtype]
    if all(x.dtype == torch.bfloat16 for x in inputs):
        value_tolerance = BFLOAT16_VALUE
    if name == "gram":
        assert_close(value, expected, value_tolerance)
    else:
        assert value.shape == expected.shape
        for entry in zip(value.flatten(), expected.flatten(), size.flatten(), strict=True):
            assert_close(entry[0], entry[1], value_tolerance, entry[2])
    for got, wanted in zip(gradients, expected_gradients, strict=True):
        assert_close(got, wanted, max(gradient_tolerance, torch.finfo(got.dtype).eps))


def run_python(*arguments, **options):
    """Returns the finished process, which must have succeeded."""
    options |= {"env": os.environ | {"TRITON_INTERPRET": "0"}, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, *arguments], **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def run_torchrun(*arguments):
    """Two processes, which meet on loopback."""
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, *arguments
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0"):
        return run_python(*command, timeout=300)


def assert_same_loss(got, expected, q, tolerances=TOLERANCES[torch.float32]):
    """Two functions of q agree in value and gradient."""
    (value, (gradient,)), (wanted, (wanted_gradient,)) = (
        value_and_gradients(function, [q]) for function in (got, expected)
    )
    assert_close(value, wanted, tolerances[0])
    assert_close(gradient, wanted_gradient, tolerances[1])


def assert_bank_is_right(bank, q):
    """Against a fresh computation on its queue."""
    queue, tolerances = bank.queue[:, : q.shape[-2]].cpu(), TOLERANCES[torch.float32]
    if torch.float64 in (q.dtype, queue.dtype):
        tolerances = 1e-10, max(1e-9, torch.finfo(q.dtype).eps)
    expected = partial(reference.conditional_hsic, bank=queue, kernel=bank.kernel())
    assert_same_loss(bank.hsic, expected, q, tolerances)


def random_labels(rows, classes, seed=0):
    return torch.randint(classes, (rows,), generator=torch.Generator().manual_seed(seed))
