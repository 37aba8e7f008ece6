"""`BackwardWatcher`: follows the `backward()` calls that the user's own code makes."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch

from tune_sgd.training.backward_calls import Backward, intercepting
from tune_sgd.utils import dtensors


class BackwardWatcher:
    """Knows which batches had a backward pass, and whether a pass's gradients are still there."""

    def __init__(self) -> None:
        #: Whether the current step's batch has had a backward pass.
        self.is_batch_used = False
        #: Whether a batch went by with none. A later pass outside any step is then on that batch:
        #: the loop has read ahead.
        self.has_idled = False
        #: The parameters that the traced pass reached, each with its gradient's version then.
        self._traced: dict[torch.Tensor, int] = {}

    def watching(
        self, run_pass: Callable[[Backward], None], has_batch: Callable[[], bool]
    ) -> AbstractContextManager[None]:
        """Inside it, this thread's calls of `backward()` go to `run_pass`, which must run each."""

        def on_backward(call: Backward) -> None:
            self.is_batch_used |= has_batch()
            run_pass(call)

        return intercepting(on_backward)

    def end_step(self) -> None:
        self.has_idled |= not self.is_batch_used
        self.is_batch_used = False

    def trace(self, reached: Iterable[torch.Tensor]) -> None:
        """Follows the gradients that the last pass gave these parameters.

        A loss matters only if they train something. An adversarial input may come from any loss.
        """
        self._traced = {each: each.grad._version for each in reached if each.grad is not None}

    def still_traced(self) -> set[torch.Tensor]:
        """The traced parameters whose gradients have not been cleared since."""
        return {
            each
            for each, version in self._traced.items()
            if each.grad is not None
            and (each.grad._version == version or dtensors.local(each.grad).to_dense().any())
        }
