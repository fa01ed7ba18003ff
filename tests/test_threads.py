"""Repeatability, and sharing the work between threads."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import hard_inputs
import pytest
import torch
from helpers import assert_close, assert_matches_reference, randn, run_python, value_and_gradients

from hsic_kernels import Gaussian, conditional_hsic, gram, hsic

pytestmark = pytest.mark.lengthy


def everything(backend):
    x, y, sigma = hard_inputs.pair(hard_inputs.far_clusters, 200, 70)
    bank = randn(5, 200, 9)

    def function(x, y, bank):
        return torch.cat(
            [
                hsic(x, y, Gaussian(sigma), backend=backend)[None],
                hsic(x, bank, backend=backend),
                conditional_hsic(y, bank, Gaussian(sigma), backend=backend)[None],
                gram(x, centered=True, backend=backend).flatten(),
            ]
        )

    value, gradients = value_and_gradients(function, (x, y, bank))
    return torch.cat([t.flatten() for t in (value, *gradients)])


def test_the_same_bits_every_time(backend, threads):
    threads(3)
    first = everything(backend)
    assert all(torch.equal(everything(backend), first) for _ in range(3))


@pytest.mark.parametrize("count", [1, 3, 7])
@pytest.mark.parametrize("members", [2, 9])
@pytest.mark.large
def test_any_number_of_threads(backend, threads, members, count):
    threads(count)
    x, bank = randn(150, 200), randn(members, 150, 64, seed=1)
    assert_matches_reference("hsic", (x, bank), backend)
    assert_matches_reference("hsic", (x, bank[0]), backend)
    assert_matches_reference("conditional_hsic", (x, bank), backend, kernel=Gaussian(12.0))
    assert_matches_reference("gram", (bank,), backend, centered=True)


def test_cpp_with_rows_too_long_for_each_thread_to_have_a_copy(threads):
    threads(3)
    x, y = randn(2, 200, 4000)
    kernel = Gaussian(90.0)
    got, expected = (
        value_and_gradients(partial(hsic, kernel=kernel, backend=name), (x, y + x))
        for name in ("cpp", "torch")
    )
    assert_close(got[0], expected[0], 1e-5)
    assert_close(torch.stack(got[1]), torch.stack(expected[1]), 1e-4)


def test_calls_from_several_python_threads(default_backend):
    expected = everything(default_backend)
    with ThreadPoolExecutor(3) as pool:
        assert all(
            torch.equal(got, expected) for got in pool.map(everything, [default_backend] * 6)
        )


def test_denormals_work_again_after_a_call(threads):
    def fresh():
        # In a new Python thread the kernels start OpenMP's threads, which torch then uses.
        threads(3)
        hsic(x, x, Gaussian(9.0), backend="cpp")
        return (torch.full((1 << 19,), 1e-30) * 1e-10).count_nonzero()

    x = randn(300, 40)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fresh).result() == 1 << 19


LONG_CALLS = {
    "forward": "hsic(x, x, Gaussian(9.0))",
    "median": "hsic(wide, wide)",
    "gram": "gram(wide, Linear())",
    "covariances": "hsic(tall, tall, Linear())",
    "bank": "GramBank(4, 2048, 4096, Gaussian(9.0), keep_sum=True)",
}


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that signals")
@pytest.mark.parametrize("name", LONG_CALLS)
@pytest.mark.slow
def test_a_signal_stops_a_long_call(name):
    """Python runs a handler inside the call or after it. Only the first leaves no result."""
    script = f"""
import signal, torch
from hsic_kernels import *
from hsic_kernels.backends import BACKENDS
x, row = torch.randn(400_000, 16), torch.randn(100_000)
wide, tall = row.unfold(0, 95_905, 1), torch.randn(400_000).unfold(0, 4096, 1)
before, library = hsic(x[:300], x[:300]), BACKENDS["cpp"].library
def timed(function):
    def call(*arguments):
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        outcomes.extend(map(function, *([a] for a in arguments)))
    return call
outcomes, originals = [], (library.forward, library.bank_rebuild, library.linear_forward)
signal.signal(signal.SIGALRM, signal.default_int_handler)
library.forward, library.bank_rebuild, library.linear_forward = map(timed, originals)
try:
    {LONG_CALLS[name]}
except KeyboardInterrupt:
    library.forward = originals[0]
    print(outcomes, bool(hsic(x[:300], x[:300]) == before))
"""
    assert run_python("-c", script, timeout=600).stdout == "[] True\n"


def test_a_handler_that_returns_lets_the_call_go_on():
    x, seen = randn(20_000, 16), []
    expected = hsic(x, x, Gaussian(4.0))
    before = signal.signal(signal.SIGVTALRM, lambda *_: seen.append(hsic(x[:9], x[:9])))
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 0.01)
        assert torch.equal(hsic(x, x, Gaussian(4.0)), expected)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert {float(value) for value in seen} == {float(hsic(x[:9], x[:9]))}


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_pool_after_a_call_in_the_parent(monkeypatch):
    monkeypatch.delenv("KMP_INIT_AT_FORK", raising=False)  # See docs/backends.md.
    script = """
import multiprocessing, torch
from hsic_kernels import *
torch.set_num_threads(2)
x = torch.randn(600, 3)
bank = GramBank(2, 3, 600, Gaussian(2.0), keep_sum=True)
def work(_):
    return tuple(independence_test(x, x.sin(), permutations=39, seed=0)), float(bank.hsic(x))
expected = work(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map_async(work, range(4)).get(120) == [expected] * 4, work(0) == expected)
"""
    assert run_python("-c", script, timeout=300).stdout == "True True\n"
