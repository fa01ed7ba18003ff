"""The Conditional-i loss."""

from numbers import Integral
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from condi.data.class_sampling import ORDERS
from hsic_kernels import GramBank, Kernel, gather_rows

_HAS_DISTRIBUTED = dist.is_available()
# From so many numbers in a chunk, sending it costs more than asking whether that is needed.
_WORTH_ASKING = 1 << 16


def _is_distributed() -> bool:
    return _HAS_DISTRIBUTED and dist.is_initialized()


class ConditionalILoss(GramBank):
    """The mean over classes c of HSIC(outlier features, queue[c]), unweighted.

    It is the regulariser of Conditional-i (Wang et al., "Out-of-Distribution Detection via
    Conditional Kernel Independence Model", NeurIPS 2022). Each queue holds recent inlier features.

    Args:
        num_classes: The number of inlier classes, each with a queue.
        feature_dim: The width of the features.
        queue_size: The number of rows in each queue.
        kernel: The kernel for both outliers and inliers.
        classes_per_step: Takes the mean over that many classes at each call, as the paper does. By
            default it is over all of them, which is exact. With many classes, the bank then keeps
            their sum, and this costs about as much as one.
        order: How those are chosen: "random" or "in_turn".
        ignore_index: `enqueue` skips the rows with this label, as cross-entropy does.
        seed: Of that choice, and of the noise that the queues start as. By default they follow
            torch.manual_seed.
        global_batch: Under torch.distributed, the outliers of all processes are joined first. By
            default they are if the bank is `shared`, and the processes then share out the work.
        options: `keep_sum`, `shared`, `process_group`, `equal_shares` and `backend`, as for
            GramBank.

    Example:
        >>> from hsic_kernels import Gaussian
        >>> criterion = ConditionalILoss(10, 32, 64, Gaussian(5.0))
        >>> outliers = torch.randn(64, 32, requires_grad=True)
        >>> loss = criterion(outliers)
        >>> criterion.enqueue(torch.randn(48, 32), torch.randint(10, (48,)))
        >>> loss.backward()
        >>> outliers.grad.shape
        torch.Size([64, 32])
    """

    draws: Tensor  # The seed of the choice of classes, and how many choices have been made.

    def __init__(
        self,
        num_classes: int,
        feature_dim: int,
        queue_size: int,
        kernel: Kernel,
        classes_per_step: int | None = None,
        *,
        order: str = "random",
        ignore_index: int = -100,
        seed: int | None = None,
        global_batch: bool | None = None,
        **options: Any,
    ) -> None:
        if order not in ORDERS:
            raise ValueError(f"order must be 'random' or 'in_turn', got {order!r}")
        if isinstance(classes_per_step, bool) or not isinstance(classes_per_step, Integral | None):
            raise TypeError(f"classes_per_step must be an integer, got {classes_per_step!r}")
        if classes_per_step is not None and not 1 <= classes_per_step <= num_classes:
            raise ValueError(
                f"classes_per_step must be at least 1 and at most num_classes = {num_classes}, "
                f"got {classes_per_step}"
            )
        if classes_per_step not in (None, num_classes):
            options["keep_sum"] = False  # Sampled classes are computed afresh.
        options |= {"ignore_index": ignore_index, "seed": seed}
        super().__init__(num_classes, feature_dim, queue_size, kernel, **options)
        self.classes_per_step, self.order = classes_per_step, order
        self.global_batch = self.shared if global_batch is None else global_batch
        seed = torch.initial_seed() % 2**63 if seed is None else int(seed)
        self.register_buffer("draws", torch.tensor([seed, 0]))

    def forward(self, outlier_features: Tensor) -> Tensor:
        """Takes (rows, feature_dim), and cuts it into chunks as long as a queue.

        A shorter last chunk meets the first slots of each queue, and the chunks' losses are
        averaged by their numbers of rows. One row has no HSIC: such a chunk is left out, and a
        batch of one row or none gives 0.
        """
        q, gathered = outlier_features, self.global_batch and _is_distributed()
        if gathered and isinstance(q, Tensor):  # Before the check, so that all processes raise.
            if self._all_have_whole_chunks(q):
                values = self.hsic(q.reshape(-1, *self.queue.shape[1:]), self._draw())
                return gather_rows(
                    values, self.process_group, equal_shares=self.equal_shares
                ).mean()
            q = gather_rows(q, self.process_group, equal_shares=self.equal_shares)
        self.check_features("outlier_features", q)
        rows, (_, size, width) = q.shape[0], self.queue.shape
        if rows < 2:
            # Through the bank all the same, so that DDP finds a gradient for every parameter.
            return 0 * self.hsic(torch.cat([q, q.new_zeros(2 - rows, width)]), self._draw())
        classes, rest = self._draw(), rows % size
        if rows <= size:
            return self.hsic(q, classes, gathered=gathered)
        chunks = q[: rows - rest].reshape(-1, size, width)
        loss = self.hsic(chunks, classes, gathered=gathered).mean()
        if rest < 2:
            return loss
        return torch.lerp(
            loss, self.hsic(q[rows - rest :], classes, gathered=gathered), rest / rows
        )

    def enqueue(self, inlier_features: Any, labels: Any) -> None:
        """Replaces the oldest rows of each label's queue. See GramBank.enqueue."""
        if isinstance(inlier_features, Tensor) and not (self.shared and _is_distributed()):
            self.check_features("inlier_features", inlier_features)
        super().enqueue(inlier_features, labels)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, classes_per_step={self.classes_per_step}"

    def _all_have_whole_chunks(self, q: Tensor) -> bool:
        """Whether each process can keep to its own rows, and only the chunks' values are gathered.

        Without the kept sum, each would have to compute all classes, which is most of the work.
        """
        _, size, width = self.queue.shape
        if not (self.shared and self.keeps_sum):
            return False
        is_whole = q.dim() == 2 and q.shape[1] == width and q.shape[0] % size == 0
        if self.equal_shares:
            return is_whole and q.shape[0] > 0
        if size * width < _WORTH_ASKING:
            return False
        own = self.cursor.new_full((1,), q.shape[0] if is_whole else -1)
        rows = gather_rows(own, self.process_group, equal_shares=True).tolist()
        return bool(min(rows) >= 0 and max(rows) > 0)

    def _draw(self) -> Tensor | None:
        if self.classes_per_step is None or self.classes_per_step == (total := len(self.queue)):
            return None
        self.synchronize()  # All processes then draw the same classes.
        classes = ORDERS[self.order](total, self.classes_per_step, self.draws[0], self.draws[1])
        self.draws[1] += 1
        return classes

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.setdefault(f"{prefix}draws", self.draws)  # Version 0.1.0 did not store them.
        super()._load_from_state_dict(state, prefix, *rest)
