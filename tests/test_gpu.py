"""Whole calls with tensors on the GPU. Without one, those that can do so rehearse on the CPU."""

from functools import partial

import hard_inputs
import pytest
import torch
import toy_data
from conftest import DEVICE, NO_CUDA, NO_TRITON
from helpers import assert_close, randn, random_labels, value_and_gradients

import condi
from hsic_kernels import (
    IMQ,
    Gaussian,
    GramBank,
    cka,
    compare_models,
    conditional_hsic,
    gram,
    hsic,
    independence_test,
    pairwise_cka,
    reference,
)
from hsic_kernels.backends import BACKENDS, choose

ON_GPU = DEVICE.type == "cuda"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@pytest.fixture(params=[name for name in BACKENDS if name != "cpp"])
def name(request):
    if obstacle := {"triton": NO_TRITON, "cuda": NO_CUDA}.get(request.param):
        pytest.skip(obstacle)
    return request.param


def inputs(n, seed=0, device=DEVICE):
    x, y, _ = hard_inputs.pair(hard_inputs.far_clusters, n, 40, seed)
    return x.to(device), torch.stack([y, y.flip(0)]).to(device)


def step(name, x, bank):
    """Every function and its gradients, with no copy from the host."""
    x, bank = x.detach().requires_grad_(), bank.detach().requires_grad_()
    value = (
        hsic(x, bank[0], Gaussian(9.0), backend=name)
        + conditional_hsic(x, bank, IMQ(9.0), backend=name)
        + cka(x, bank[1], Gaussian(9.0), unbiased=True, backend=name)
        + gram(x, Gaussian(9.0), centered=True, backend=name)[0, 3]
    )
    return torch.cat(
        [t.flatten() for t in (value.detach(), *torch.autograd.grad(value, (x, bank)))]
    )


@pytest.mark.filterwarnings("error:hsic_kernels")
def test_auto_takes_a_fused_back_end_and_has_no_cause_to_leave_it():
    n = 300 if ON_GPU else 20
    assert_close(step("auto", *inputs(n)).cpu(), step("cpp", *inputs(n, device="cpu")), 1e-4)
    assert choose("auto", inputs(n)[0].device) != "torch" or (NO_TRITON and NO_CUDA)


@needs_gpu
@pytest.mark.parametrize("kind", ["text", "images"])
def test_training_gives_the_same_bits_twice(tmp_path, kind):
    files = toy_data.training_files(tmp_path, kind)
    options = {"epochs": 2, "batch_size": 16, "outlier_batch_size": 8, "progress": False}
    first, second = (
        condi.train_files(*files, out=tmp_path / run, device=DEVICE.type, **options).model
        for run in "ab"
    )
    assert next(first.parameters()).device.type == DEVICE.type
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_it_agrees_with_the_cpu(name):
    n = 300 if ON_GPU else 20
    assert_close(step(name, *inputs(n)).cpu(), step("cpp", *inputs(n, device="cpu")), 1e-4)


def test_layers_and_tests_of_independence_agree_with_the_cpu(name):
    def results(backend, device):
        x, bank = inputs(300 if ON_GPU else 20, device=device)
        options = {"permutations": 19, "seed": 0, "backend": backend}
        y = randn(len(x)).numpy()
        tests = [independence_test(x, y, method=m, **options) for m in ("permutation", "gamma")]
        matrix = pairwise_cka([x, bank[0]], bank.unbind(), Gaussian(), backend=backend)
        assert matrix.device == x.device
        return matrix.cpu(), torch.tensor(tests)

    for got, expected in zip(results(name, DEVICE), results("cpp", "cpu"), strict=True):
        assert_close(got, expected, 1e-5)


def test_the_linear_route_agrees_with_the_cpu(name):
    def results(backend, device):
        x, y = (t.to(device).requires_grad_() for t in randn(2, 3000, 4))
        values = cka(x, x + y, unbiased=True, backend=backend)
        values = values + pairwise_cka([x, y.relu()], [x + y], backend=backend)
        values = values + pairwise_cka(
            [x.view(30, -1), y.view(30, -1)], [(x + y).view(30, -1)], backend=backend
        )
        return [t.cpu() for t in (values, *torch.autograd.grad(values.sum(), (x, y)))]

    for got, expected in zip(results(name, DEVICE), results("cpp", "cpu"), strict=True):
        assert_close(got, expected, 1e-5)


@needs_gpu
def test_models_on_different_devices_agree_with_the_cpu():
    first, second = (torch.nn.Sequential(torch.nn.Linear(8, 9000), torch.nn.ReLU()) for _ in "xy")
    batches = randn(3, 16, 8).unbind()
    expected = compare_models(first, second, batches).matrix
    assert_close(compare_models(first.to(DEVICE), second, batches).matrix, expected, 1e-5)
    assert_close(compare_models(first, second.to(DEVICE), batches).matrix, expected, 1e-5)


@pytest.mark.parametrize("n", [300, 5000] if ON_GPU else [20])
def test_the_same_bits_every_time(name, n):
    """A race, or a sum in no fixed order, shows here."""
    first, *others = (step(name, *inputs(n)) for _ in range(10 if ON_GPU else 2))
    assert all(torch.equal(first, other) for other in others)


def test_many_rows(name):
    # In a matrix of 65,536 rows, offsets pass 32 bits. Repeating rows leaves the means as they are.
    distinct, copies = (256, 256) if ON_GPU else (8, 4)
    x, y, sigma = hard_inputs.pair(hard_inputs.ordinary, distinct, 16)
    n, kernel = distinct * copies, Gaussian(sigma)
    factor = (n / (n - 1) * (distinct - 1) / distinct) ** 2

    def repeated(*rows):
        return hsic(*(t.to(DEVICE).repeat(copies, 1) for t in rows), kernel, backend=name).cpu()

    value, gradients = value_and_gradients(repeated, (x, y))
    exact, wanted = value_and_gradients(lambda *t: factor * reference.hsic(*t, kernel), (x, y))
    assert_close(value, exact, 1e-5)
    for pair in zip(gradients, wanted, strict=True):
        assert_close(*pair, 1e-4)
    if not ON_GPU or torch.cuda.mem_get_info()[0] > 8 * n * n:
        corner = gram(x.to(DEVICE).repeat(copies, 1), kernel, backend=name)[-distinct:, :distinct]
        assert_close(corner.cpu(), reference.gram(x, kernel), 1e-5)


def test_compile_and_autocast(name):
    torch.compiler.reset()
    x, bank = inputs(20)
    loss = partial(conditional_hsic, kernel=Gaussian(9.0), backend=name)
    compiled = torch.compile(loss, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    value, gradients = value_and_gradients(loss, (x, bank))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got, got_gradients = value_and_gradients(compiled, (x, bank))
    for pair in zip((got, *got_gradients), (value, *gradients), strict=True):
        assert_close(*pair, 1e-6)


@needs_gpu
def test_a_graph_replays_on_new_inputs(name):
    static, graph, stream = inputs(300), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(name, *static)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        result = step(name, *static)
    # The second has a NaN, and so takes the float64 route that the capture never saw.
    for seed, poison in (1, 0), (2, torch.nan), (3, 0):
        fresh = inputs(300, seed)
        fresh[0][5, 5] += poison
        for old, new in zip(static, fresh, strict=True):
            old.copy_(new)
        graph.replay()
        torch.testing.assert_close(result, step(name, *fresh), rtol=0, atol=0, equal_nan=True)


@needs_gpu
def test_work_goes_on_the_current_stream(name):
    fresh, stream = inputs(300), torch.cuda.Stream()
    expected, late = step(name, *fresh), [torch.zeros_like(t) for t in fresh]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(500_000_000)  # Cycles. A kernel on another stream would read zeros.
        for old, new in zip(late, fresh, strict=True):
            old.copy_(new)
        result = step(name, *late)
    torch.cuda.synchronize()
    assert torch.equal(result, expected)


@needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_host_never_waits(name):
    x, bank = inputs(300)

    def work():
        return torch.cat([step(name, x, bank), hsic(x, bank, backend=name)])

    expected = work()
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(got, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current(name):
    got = step(name, *inputs(300, device="cuda:1"))
    assert_close(got.cpu(), step(name, *inputs(300)).cpu(), 1e-5)


class Training:
    """A bank, and one step on it. Classes share slots, so their programs meet in the ledger."""

    def __init__(self, name, device=DEVICE):
        classes, n, d = (30, 100, 70) if ON_GPU else (2, 4, 3)
        self.bank = GramBank(classes, d, n, Gaussian(9.0), keep_sum=True, seed=0, backend=name).to(
            device
        )
        self.q, self.rows = (randn(n, d, seed=seed).to(device) for seed in (1, 2))
        self.labels = random_labels(n, classes).to(device)

    def __call__(self):
        q = self.q.detach().requires_grad_()
        value = self.bank.hsic(q)
        self.bank.enqueue(self.rows.mul_(1.1), self.labels)
        return torch.cat([value.detach()[None], torch.autograd.grad(value, q)[0].flatten()])


def test_the_bank_agrees_with_the_cpu_and_does_not_drift(name):
    there, here = Training(name), Training("cpp", "cpu")
    for _ in range(40 if ON_GPU else 2):
        assert_close(there().cpu(), here(), 1e-4)
    kept = there.bank.mean_gram()
    there.bank.refresh()
    assert torch.equal(kept, there.bank.mean_gram())
    there.bank.backend = "auto"
    assert_close(there.bank.cpu().mean_gram(), here.bank.mean_gram(), 1e-6)


@needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_bank_never_waits_and_is_captured(name):
    plain, captured, graph = Training(name), Training(name), torch.cuda.CUDAGraph()
    plain()
    captured()
    with torch.cuda.graph(graph):
        result = captured()
    for _ in range(3):
        torch.cuda.set_sync_debug_mode("error")
        try:
            expected = plain()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph.replay()
        assert torch.equal(result, expected)


@needs_gpu
def test_a_label_out_of_range_is_reported_by_a_later_call(name):
    step = Training(name)
    before = step.bank.queue.clone()
    step.bank.enqueue(step.rows, step.labels - 200)
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="in an earlier batch"):
        step()
    assert torch.equal(step.bank.queue, before)
