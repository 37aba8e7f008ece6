"""`BackwardWatcher`: follows the `backward()` calls that the user's own code makes."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from tune_sgd.training.backward_calls import Backward, intercepting
from tune_sgd.utils.wrapping import replaced


class BackwardWatcher:
    """Knows which batches had a backward pass."""

    def __init__(self) -> None:
        #: Whether the current step's batch has had a backward pass.
        self.is_batch_used = False
        #: Whether a batch went by with none. A later pass outside any step is then on that batch:
        #: the loop has read ahead.
        self.has_idled = False
        self.is_in_pass = False

    def watching(
        self, run_pass: Callable[[Backward], None], has_batch: Callable[[], bool]
    ) -> AbstractContextManager[None]:
        """Inside it, this thread's calls of `backward()` go to `run_pass`, which must run each."""

        def on_backward(call: Backward) -> None:
            self.is_batch_used |= has_batch()
            with replaced(self, "is_in_pass", True):
                run_pass(call)

        return intercepting(on_backward)

    def end_step(self) -> None:
        self.has_idled |= not self.is_batch_used
        self.is_batch_used = False
