"""Share work among the processes that `torchrun` started. Alone, each of these is a plain call.

All ranks run the same program and take the same decisions. They part only to simulate their own
paths, and then exchange what they found.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from kolmoverify.errors import InputError, RankError

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among `count` that share a job.

    With `card_to_card`, tensors on a GPU travel by NCCL. Otherwise they go through the host.
    """

    rank: int = 0
    count: int = 1
    card_to_card: bool = False

    @staticmethod
    def current() -> "Ranks":
        """Those of the enclosing `distributed` block. A call asks once, and passes them down."""
        return _enclosing.get()

    def share(self, items: range, of: int | None = None) -> range:
        """This rank's part, or that of the rank `of`."""
        number = self.rank if of is None else of
        return items[len(items) * number // self.count : len(items) * (number + 1) // self.count]

    def gather(self, value: T, about: object) -> list[T]:
        """Every rank's value. `about` names the job, and must be the same on all."""
        if self.count == 1:
            return [value]
        found: list[Any] = [None] * self.count
        with self._connection() as group:
            group.all_gather_object(found, (value, about))
        if other := next((job for _, job in found if job != found[0][1]), None):
            raise InputError(
                f"the ranks are on different jobs, {found[0][1]} and {other}: make the same calls "
                "with the same seed on every rank, on machines of one kind."
            )
        return [value for value, _ in found]

    @contextmanager
    def failing_together(self, kind: Any, about: object) -> Iterator[None]:
        """If the block raises this kind of error on one rank, it does on all."""
        failure = None
        try:
            yield
        except kind as error:
            failure = error
        if first := next(filter(None, self.gather(failure, about)), None):
            raise failure or first

    def on_first(self, work: Callable[[], T]) -> T:
        """The first rank does the work, such as reading a file, and all get its result."""
        with self.failing_together((InputError, OSError), "the first rank's work"):
            result: Any = None if self.rank else work()
        return self.gather(result, "the first rank's result")[0]

    def largest(self, numbers: list[float]) -> list[float]:
        if self.count == 1:
            return numbers
        import torch

        tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        with self._connection() as group:
            group.all_reduce(tensor, group.ReduceOp.MAX)
        return tensor.tolist()

    def average(self, tensors: Sequence["Tensor"]) -> None:
        """Replace each tensor by its mean over the ranks. They have one dtype and device."""
        if self.count == 1:
            return
        import torch

        flat = self._for_travel(torch.cat([tensor.flatten() for tensor in tensors]))
        with self._connection() as group:
            group.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape) / self.count)

    def copy_from(self, source: int, tensors: Iterable["Tensor"]) -> None:
        if self.count == 1:
            return
        with self._connection() as group:
            for tensor in tensors:
                packed = self._for_travel(tensor.detach().contiguous())
                group.broadcast(packed, source)
                tensor.detach().copy_(packed)

    def _for_travel(self, tensor: "Tensor") -> "Tensor":
        return tensor if self.card_to_card else tensor.cpu()

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        import torch.distributed as group

        try:
            yield group
        except RuntimeError as error:
            message = f"rank {self.rank} lost touch with another, which may have died."
            raise RankError(message) from error


ALONE = Ranks()
_enclosing: ContextVar[Ranks] = ContextVar("ranks", default=ALONE)


@contextmanager
def distributed() -> Iterator[int]:
    """Under `torchrun`, share the simulations, audits, MLMC runs and trainings in this block.

    Every rank must make the same calls, and gets the same results. Yields this process's rank.
    Without `torchrun` it does nothing, and yields 0.
    """
    launched = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1
    if Ranks.current().count > 1 or not launched:
        yield Ranks.current().rank
        return
    import torch.distributed as group

    # Optimizers load this module. Loaded later, its default arguments would keep the group's
    # threads alive, and those can abort the process as it exits.
    import torch.distributed.nn.functional  # noqa: F401

    is_ours = not group.is_initialized()
    if is_ours:
        group.init_process_group("cpu:gloo,cuda:nccl" if _take_a_card() else "gloo")
    ranks = Ranks(group.get_rank(), group.get_world_size(), "nccl" in group.get_backend())
    token = _enclosing.set(ranks)
    try:
        yield ranks.rank
        ranks.gather(None, "the end")  # or a rank that leaves early could cut another off
        if is_ours:
            group.destroy_process_group()
    finally:
        _enclosing.reset(token)


def _take_a_card() -> bool:
    """Give this rank its GPU. Returns whether NCCL can serve: it refuses two ranks on one card."""
    import torch

    cards = torch.cuda.device_count()
    if not cards:
        return False
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % cards)
    one_each = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) <= cards
    return one_each and torch.distributed.is_nccl_available()
