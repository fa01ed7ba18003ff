"""Two real gloo processes on loopback, against one process on the joined batch."""

import pytest
import torch
import two_processes
from helpers import assert_close, randn, run_torchrun
from two_processes import LOSSES, Model, train

from hsic_kernels import HSICLoss, Linear, StreamingCKA, gather_rows, reference

OWN = [randn(8, 4, seed=rank + 1) for rank in (0, 1)]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_torchrun(two_processes.__file__, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("name", LOSSES)
def test_loss_and_gradients_equal_those_of_one_process(ranks, name):
    model = Model(LOSSES[name]())
    model.criterion.load_state_dict(ranks[0][name]["start"])
    expected = train(model)
    for rank in ranks:
        for (loss, *gradients), (wanted, *others) in zip(
            rank[name]["steps"], expected, strict=True
        ):
            assert_close(loss, wanted, 1e-5)
            for pair in zip(gradients, others, strict=True):
                assert_close(*pair, 1e-4)
        torch.testing.assert_close(rank[name]["end"], model.criterion.state_dict())


@pytest.mark.parametrize("name", ["all classes", "sampled", "learned"])
def test_every_process_holds_the_same_bank_with_no_broadcast_of_it(ranks, name):
    first, second = (rank[name] for rank in ranks)
    assert_same(first["start"]["queue"], second["start"]["queue"])
    assert_same(first["end"], second["end"])
    assert first["broadcasts"] == 3  # The queue, its cursor and the draws, on first use.
    assert first["bytes for DDP"] == 16


def test_banks_that_start_apart_agree_on_first_use(ranks):
    assert_same(ranks[0]["early"], ranks[1]["early"])


def test_each_process_may_keep_to_its_own_batch(ranks):
    for own, rank in zip(OWN, ranks, strict=True):
        loss, queue = rank["local"]
        assert_same(queue[:2], torch.stack(OWN))
        assert_close(loss, reference.conditional_hsic(own, queue, Linear()), 1e-5)
        assert_close(rank["group"], reference.hsic(own, own), 1e-5)
    loss, queue, plain = ranks[0]["apart"]
    assert_close(loss, reference.conditional_hsic(OWN[0], queue, Linear()), 1e-5)
    assert_close(plain, reference.hsic(OWN[0], OWN[0]), 1e-5)


def test_a_fault_in_one_process_is_an_error_in_all(ranks):
    assert ranks[0]["errors"] == ranks[1]["errors"]
    causes = "from 0 to 2, got 3", "(8, 3)", "torch.float64", "with a gradient"
    assert all(cause in error for cause, error in zip(causes, ranks[0]["errors"], strict=True))
    assert all(rank["whole"] for rank in ranks)


def test_gathering_other_shapes_and_types(ranks):
    expected = [
        torch.cat([own[: 2 + rank, 0] > 0 for rank, own in enumerate(OWN)]),
        torch.cat([own.view(2, 4, 4)[:, rank:].bfloat16() for rank, own in enumerate(OWN)], 1),
        torch.zeros(0, dtype=torch.int64),
    ]
    for rank in ranks:
        assert_same(rank["gathered"], expected)
        # Two losses of s³ with s = 3 give each of three rows the slope 6 s², and 36 s in all.
        assert rank["second"].unique().tolist() == [108]


def test_one_process_needs_no_group():
    assert gather_rows(OWN[0]) is OWN[0]
    assert_close(HSICLoss(global_batch=True)(*OWN), reference.hsic(*OWN), 1e-5)


def test_streaming_cka_adds_up_over_processes(ranks):
    def of(batches):
        metric = StreamingCKA()
        for x in batches:
            metric.update([x, x.relu()])
        return metric.compute()

    batches = randn(3, 8, 4)
    for rank, found in enumerate(each["streaming"] for each in ranks):
        assert_close(found["all"], of(batches), 1e-6)
        assert_close(found["models"], of(batches), 1e-6)
        assert_same(found["own"], of(batches[rank::2]))
        assert_same(found["first"], of(batches[::2]))
        assert found["layers"] == ["0", "1"]
