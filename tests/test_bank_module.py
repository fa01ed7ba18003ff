"""GramBank stays right through what PyTorch and users do to a module."""

import copy
import io
import re
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from helpers import assert_bank_is_right, assert_close, assert_same_loss, randn, random_labels
from torch import nn

from hsic_kernels import IMQ, Gaussian, GramBank, Linear, reference
from hsic_kernels.backends import BACKENDS
from hsic_kernels.bank import labels as label_checks
from hsic_kernels.bank import operators as bank_operators
from hsic_kernels.core.fixed_point import Bank

Q, FEATURES, LABELS = randn(8, 5, seed=1), randn(13, 5, seed=2), random_labels(13, 3)
KERNELS = {
    "fixed": lambda: Gaussian(3.0),
    "median": Gaussian,
    "learned": lambda: IMQ(nn.Parameter(torch.tensor(2.0))),
    "buffer": lambda: Gaussian(torch.tensor(3.0)),
}


def make(kernel=Gaussian(3.0), seed=0, **options):
    bank = GramBank(3, 5, 8, kernel, seed=seed, **{"keep_sum": True} | options)
    bank.enqueue(FEATURES.flip(1), LABELS)
    return bank


@pytest.fixture
def bank():
    return make()


@pytest.fixture
def rebuilds(monkeypatch):
    spy = mock.Mock(wraps=BACKENDS["cpp"].bank_rebuild)
    monkeypatch.setattr(BACKENDS["cpp"], "bank_rebuild", spy)
    return spy


def assert_goes_on(bank):
    assert_bank_is_right(bank, Q)
    bank.enqueue(FEATURES, LABELS)
    assert_bank_is_right(bank, Q)


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize("kernel", ["fixed", "median", "learned"])
def test_enqueue_between_forward_and_backward(kernel, compiler, rebuilds):
    bank, q = make(KERNELS[kernel]()), Q.clone().requires_grad_()
    leaves, address = [q, *bank.parameters()], bank.queue.data_ptr()

    def step(q, features):
        loss = bank.hsic(q)
        bank.enqueue(features, LABELS)
        return loss

    torch.compiler.reset()
    step = torch.compile(step, fullgraph=True, backend=compiler) if compiler else step
    twin = copy.deepcopy(bank)
    rebuilds.reset_mock()
    for features in FEATURES, -FEATURES, 2 * FEATURES:
        expected = reference.conditional_hsic(q, bank.queue.clone(), bank.kernel())
        loss = step(q, features)
        bank.enqueue(features[:2], LABELS[:2])
        assert_close(loss, expected, 1e-5)
        for pair in zip(*(torch.autograd.grad(x, leaves) for x in (loss, expected)), strict=True):
            assert_close(*pair, 1e-4)
        twin.enqueue(torch.cat([features, features[:2]]), torch.cat([LABELS, LABELS[:2]]))
        assert torch.equal(bank.queue, twin.queue)
    assert bank.queue.data_ptr() == address
    assert not rebuilds.called


def test_the_compiled_step_does_not_copy_the_queue(bank, monkeypatch):
    spy = mock.Mock(wraps=BACKENDS["cpp"].bank_enqueue)
    monkeypatch.setattr(BACKENDS["cpp"], "bank_enqueue", spy)

    @torch.compile(fullgraph=True, dynamic=True)
    def step(q, features, labels):
        bank.enqueue(features, labels)
        return bank.hsic(q)

    for rows in 8, 5, 7:
        bank.queue[0, 0] += 1  # The graph has to notice this too.
        value = step(Q[:rows].clone().requires_grad_(), FEATURES[:rows], LABELS[:rows])
        assert_close(
            value, reference.conditional_hsic(Q[:rows], bank.queue[:, :rows], bank.kernel()), 1e-5
        )
        assert spy.call_args[0][0].queue.data_ptr() == bank.queue.data_ptr()


def test_opcheck(default_backend):
    bank, operators = make(backend=default_backend), torch.ops.hsic_kernels
    state, options = (bank.queue, bank._gram_sum), (*Gaussian.spec, 1 / 3, default_backend)
    torch.library.opcheck(operators.bank_mean, (*state, 7, *options))
    torch.library.opcheck(operators.bank_copy, (bank.queue[:, :3], LABELS[:2]))
    for gram_sum in bank._gram_sum, None:
        arguments = bank.queue, gram_sum, bank.cursor, FEATURES[:3], LABELS[:3], -100, *options
        torch.library.opcheck(operators.bank_enqueue, arguments)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("kernel", KERNELS)
def test_state_round_trips_to_the_bit(kernel, assign):
    first, second = (nn.Sequential(make(KERNELS[kernel](), seed)) for seed in (0, 1))
    second[0].enqueue(FEATURES[:3], LABELS[:3])
    if first[0].kernel.sigma is not None:
        first[0].kernel.sigma.data += 1
    second.load_state_dict(through_a_file(first.state_dict(), weights_only=True), assign=assign)
    for (bank,) in first, second:
        bank.enqueue(FEATURES, LABELS)
    assert torch.equal(first[0].hsic(Q), second[0].hsic(Q))
    assert_goes_on(second[0])


def test_a_state_of_another_shape_is_refused(bank):
    with pytest.raises(RuntimeError, match="size mismatch for queue"):
        bank.load_state_dict(GramBank(3, 5, 9, Linear()).state_dict())
    with pytest.raises(RuntimeError, match=r'Missing key.*"cursor"'):
        bank.load_state_dict({"queue": bank.queue * 2})
    assert_goes_on(bank)


CHANGES = {
    "half": lambda bank: bank.half(),
    "there and back": lambda bank: bank.bfloat16().double(),
    "type": lambda bank: bank.type(torch.float16),
    "in a parent": lambda bank: nn.Sequential(bank).half(),
    "write": lambda bank: bank.queue[1].mul_(3),
    "write, then enqueue": lambda bank: (bank.queue.mul_(3), bank.enqueue(FEATURES, LABELS)),
    "write through the state": lambda bank: bank.state_dict()["queue"].mul_(3),
    "hidden write": lambda bank: (bank.queue.data.mul_(3), bank.refresh()),
    "new queue": lambda bank: setattr(bank, "queue", randn(5, 8, 3).permute(2, 1, 0)),
    "new kernel": lambda bank: setattr(bank, "kernel", Linear()),
    "new bandwidth": lambda bank: setattr(bank, "kernel", Gaussian(1.5)),
    "median rule": lambda bank: setattr(bank, "kernel", IMQ()),
    "new back end": lambda bank: setattr(bank, "backend", "torch"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes(bank, change):
    CHANGES[change](bank)
    assert_goes_on(bank)


def test_a_tensor_bandwidth_may_change():
    bank = make(KERNELS["buffer"]())
    bank.kernel.sigma.fill_(1.5)
    assert_goes_on(bank)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda bank: through_a_file(bank, weights_only=False),
        lambda bank: copy.copy(bank.share_memory()),  # As torch.multiprocessing passes it on.
    ],
)
def test_copies_are_apart(bank, duplicate):
    before = bank.queue.clone()
    assert_goes_on(duplicate(bank))
    assert torch.equal(bank.queue, before)
    assert_goes_on(bank)


def test_moving_between_devices(bank):
    with torch.device("meta"):
        other = GramBank(3, 5, 8, Gaussian(3.0), keep_sum=True, backend="cpp")
    other.to_empty(device="cpu").load_state_dict(bank.state_dict())
    assert torch.equal(other.hsic(Q), bank.hsic(Q))
    assert bank.to("meta").queue.is_meta
    assert bank.cursor.is_meta


def test_a_back_end_for_another_device_waits_to_be_moved(monkeypatch):
    monkeypatch.setattr(BACKENDS["torch"], "obstacle", lambda device: "wrong device")
    bank = GramBank(3, 5, 8, Linear(), backend="torch")
    for call in lambda: bank.hsic(Q), lambda: bank.enqueue(FEATURES, LABELS):
        with pytest.raises(RuntimeError, match="cannot run: wrong device"):
            call()
    monkeypatch.undo()
    assert bank.double().mean_gram().shape == (8, 8)


@pytest.mark.parametrize("kernel", ["fixed", "median"])
def test_steps_cost_no_rebuild_and_no_copy(kernel, rebuilds, monkeypatch):
    bank = make(KERNELS[kernel]())
    rebuilds.reset_mock()
    monkeypatch.setattr(bank_operators, "copy_classes", mock.Mock(side_effect=AssertionError))
    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with mode():
            bank.to("cpu").float().enqueue(FEATURES, LABELS)
            bank.state_dict()
            bank.hsic(Q.clone().requires_grad_(kernel == "fixed"))
    assert not rebuilds.called


WAYS_IN = {
    "built": make,
    "converted": lambda: make().double(),
    "assigned": lambda: (bank := make(), setattr(bank, "queue", randn(3, 8, 5)))[0],
    "loaded": lambda: (
        bank := make(),
        bank.load_state_dict(copy.deepcopy(bank.state_dict()), assign=True),
    )[0],
    "copied": lambda: copy.deepcopy(make()),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_a_bank_from_inference_mode_sees_direct_writes_and_trains(way):
    with torch.inference_mode():
        bank = WAYS_IN[way]()
        bank.enqueue(FEATURES, LABELS)
        bank.queue.mul_(3)
        assert_close(bank.hsic(Q), reference.conditional_hsic(Q, bank.queue, bank.kernel()), 1e-5)
    bank.queue[1] += randn(8, 5)
    assert_goes_on(bank)


@pytest.mark.parametrize("backend", ["cpp", "torch"])
def test_threads_that_enqueue_and_read_at_once(backend, one_thread):
    bank = GramBank(2, 64, 64, Gaussian(8.0), keep_sum=True, seed=0, backend=backend)
    q, rounds = randn(64, 64), 100 if backend == "cpp" else 10

    def work(seed):
        for step in range(rounds):
            bank.enqueue(randn(33, 64, seed=seed + 3 * step), torch.arange(33) % 2)
            assert bank.hsic(q).isfinite()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert bank.cursor.tolist() == [3 * rounds * 17 % 64, 3 * rounds * 16 % 64]
    kept = bank.mean_gram()
    bank.refresh()
    assert torch.equal(kept, bank.mean_gram())


@pytest.mark.parametrize("method", ["bank_enqueue", "bank_rebuild"])
def test_an_interrupted_update_leaves_no_wrong_sum(bank, monkeypatch, method):
    def interrupted(state, *_):
        state.gram_sum[1, 0, -1] += 1
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(BACKENDS["cpp"], method, interrupted)
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            bank.enqueue(FEATURES, LABELS)
            bank.queue.mul_(2)
            bank.hsic(Q)
    assert_goes_on(bank)


@pytest.mark.parametrize(("classes", "keeps"), [(1, False), (10, False), (20, False), (100, True)])
def test_it_chooses_between_the_sum_and_every_class(classes, keeps):
    bank = GramBank(classes, 128, 8, Gaussian(12.0), seed=0)
    assert (bank._gram_sum is not None) == keeps
    q = randn(8, 3).requires_grad_()
    expected = reference.conditional_hsic(q, bank.queue.clone(), bank.kernel())
    loss = bank.hsic(q)
    bank.enqueue(randn(13, 128, seed=1), random_labels(13, classes))
    assert_close(*(torch.autograd.grad(value, q)[0] for value in (loss, expected)), 1e-4)
    mean = reference.gram(bank.queue, bank.kernel(), centered=True).mean(0)
    assert_close(bank.mean_gram(), mean, 1e-12)
    bank.keep_sum = not keeps
    assert (bank._gram_sum is None) == keeps
    assert_bank_is_right(bank, q)


def test_autocast_changes_nothing(default_backend):
    plain = make(backend=default_backend)
    with torch.autocast("cpu", torch.bfloat16):
        value = make(backend=default_backend).hsic(Q)
    assert torch.equal(value, plain.hsic(Q))


@pytest.mark.parametrize("kernel", ["fixed", "median"])
def test_second_derivatives(kernel):
    bank = make(KERNELS[kernel]())

    def penalty(loss):
        return lambda q: torch.autograd.grad(loss(q), q, create_graph=True)[0].square().sum()

    expected = penalty(lambda q: reference.conditional_hsic(q, bank.queue, bank.kernel()))
    assert_same_loss(penalty(bank.hsic), expected, Q)


def test_the_torch_back_end_reads_nothing_back():
    """Meta tensors have no values."""
    queue, matrix = torch.empty(3, 8, 5, device="meta"), torch.empty(8, 8, device="meta").double()
    bank = Bank(queue, queue.new_empty(8, 8, 4, dtype=torch.int64), IMQ.spec, 1.0)
    BACKENDS["torch"].bank_rebuild(bank)
    BACKENDS["torch"].bank_enqueue(bank, *(x.to("meta") for x in (LABELS[:3], FEATURES, LABELS)))
    BACKENDS["torch"].bank_mean(bank, matrix)
    assert matrix._version == 1


def test_labels_on_a_gpu_are_reported_once_they_have_arrived(monkeypatch):
    stream = mock.Mock()
    arrived = stream.record_event().query
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(label_checks, "_PENDING", deque())
    arrived.return_value = False
    for label in 0, 7, 1:
        label_checks.check_later(torch.tensor([label]), 3)
    arrived.return_value = True
    with pytest.raises(ValueError, match="0 to 2, got 7 in an earlier batch, which was left out"):
        label_checks.check_later(LABELS, 3)
    label_checks.check_later(LABELS, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.enqueue(FEATURES, LABELS.float()), "integers, got torch.float32"),
        (
            lambda b: b.enqueue(FEATURES, LABELS.tolist()),
            "labels must be a torch.Tensor or a NumPy array, got list",
        ),
        (lambda b: b.enqueue(FEATURES, LABELS[:1]), "shape (13,), got (1,)"),
        (lambda b: b.enqueue(FEATURES[:, 1:], LABELS), "shape (rows, 5), got (13, 4)"),
        (lambda b: b.enqueue(FEATURES.to("meta"), LABELS), "features is on meta"),
        (lambda b: b.hsic(FEATURES), "rows of q must be at most 8, got 13"),
        (lambda b: b.hsic(Q[:1]), "rows of q must be at least 2, got 1"),
        (lambda b: b.hsic(Q, torch.tensor([3])), "classes must be from 0 to 2, got 3"),
        (lambda b: b.hsic(Q, LABELS[:0]), "classes must have shape (count,) with count >= 1"),
        (lambda b: b.mean_gram(9), "rows must be at most 8, got 9"),
        (lambda b: setattr(b, "queue", Q), "queue must keep shape (3, 8, 5), got (8, 5)"),
        (lambda b: setattr(b, "kernel", 3.0), "kernel must be a kernel, such as Gaussian()"),
        (lambda b: setattr(b, "backend", "gpu"), "backend must be one of"),
        (
            lambda b: make(Gaussian()).mean_gram(),
            "takes Linear(), Distance() or a number for sigma",
        ),
        (lambda b: GramBank(3, 5, 1, Linear()), "queue_size must be at least 2, got 1"),
        (lambda b: GramBank(3.0, 5, 8, Linear()), "num_classes must be an integer, got 3.0"),
        (lambda b: GramBank(2**40, 5, 8, Linear()), "num_classes must be at most 1048576"),
        (lambda b: GramBank(3, 5, 8, Linear(), seed=-1), "seed must be at least 0, got -1"),
    ],
)
def test_bad_input_leaves_the_bank_whole(bank, call, message):
    before = copy.deepcopy(bank.state_dict())
    with pytest.raises((TypeError, ValueError, RuntimeError), match=re.escape(message)):
        call(bank)
    torch.testing.assert_close(bank.state_dict(), before, rtol=0, atol=0)
    assert_goes_on(bank)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_copy_of_a_large_queue_outlasts_an_enqueue(monkeypatch, compiled, dtype):
    monkeypatch.setattr("hsic_kernels.bank.operators._NEW_PAGES_FROM", 0)
    bank, q = GramBank(3, 4, 9, Gaussian()).to(dtype), randn(9, 4).requires_grad_()
    (expected,) = torch.autograd.grad(reference.conditional_hsic(q, bank.queue.clone()), q)
    loss = (torch.compile(bank.hsic, backend="aot_eager") if compiled else bank.hsic)(q)
    bank.enqueue(randn(20, 4, seed=1), random_labels(20, 3))
    assert_close(torch.autograd.grad(loss, q)[0], expected, 1e-4)
