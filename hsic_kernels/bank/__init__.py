"""Queues of features for each class, and HSIC against all of them."""

from hsic_kernels.bank.module import GramBank

__all__ = ["GramBank"]
