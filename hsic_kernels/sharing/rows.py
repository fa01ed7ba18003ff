"""The rows that each process has of a global batch."""

from torch import Tensor

from hsic_kernels.core import checks
from hsic_kernels.sharing import agreement, collectives
from hsic_kernels.sharing.group import Peers


class Rows:
    """One or two tensors of every process, which are checked to differ in nothing but their rows.

    `named` has them under the names that errors call them by. If they are `paired`, they must have
    the same number of rows in each process. With `equal_shares`, nothing is asked of the others
    yet, and the gather checks that promise. All must have the same `settings` too.
    """

    def __init__(
        self,
        named: dict[str, Tensor],
        peers: Peers,
        equal_shares: bool,
        paired: bool = True,
        settings: int = 0,
    ) -> None:
        self.own, self.peers = list(named.values()), peers
        description = agreement.describe(self.own, settings)
        self._promise = description if equal_shares else None
        if equal_shares:
            table = [description] * peers.size
        else:
            table = collectives.compare(self.own[0].detach(), description, peers.name).tolist()
        # For each tensor, the number of rows in each process.
        self.shares = [[row[at * agreement.FIELDS] for row in table] for at in range(len(named))]
        try:
            for argument, x in named.items():
                checks.check_features(argument, x)
            if paired and self.shares[0] != self.shares[-1]:
                raise ValueError(
                    f"{' and '.join(named)} must have the same number of rows in each process, "
                    f"got {self.shares[0]} and {self.shares[-1]}"
                )
        except ValueError:
            self.check_promise()  # The fault may be this process's alone, and the others wait.
            raise

    def join(self) -> list[Tensor]:
        """Each tensor, with the rows of all processes in the order of their ranks."""
        shares = [count for counts in self.shares for count in counts]
        return list(collectives.gather(self.own, shares, self._promise, self.peers.name))

    def check_promise(self) -> None:
        """For a caller that does not join them."""
        if self._promise is not None:
            nothing = [self.own[0].new_empty(0)]
            collectives.gather(nothing, [0] * self.peers.size, self._promise, self.peers.name)
