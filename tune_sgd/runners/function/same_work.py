"""`SameWork`: notices ranks that all train on the same batches, for want of a prepared loader."""

import math

import torch

from tune_sgd.training.backward_calls import Backward
from tune_sgd.training.lockstep_run import LockstepRun
from tune_sgd.training.user_code import mistake

#: The first backward passes that are compared. Some may be alike, such as a weight penalty's.
_PASSES = 8


class SameWork:
    """Compares the ranks' own gradients, so a function that shards its data itself passes."""

    def __init__(self, run: LockstepRun) -> None:
        self._run = run
        self._marks: list[float] = []
        self._is_judged = run.comm.size == 1

    def measured(self, call: Backward) -> Backward:
        """The same call, which also notes this rank's gradient before that is averaged."""
        if self._is_judged:
            return call
        strategy = self._run.strategy

        def run() -> None:
            call.run()
            if strategy.is_sharded:
                own = [] if call.loss is None or self._run.gradients.has_gathered else [call.loss]
            else:
                own = [p.grad for p in strategy.parameters if p.grad is not None]
            self._marks.append(sum(map(_mark, own)))

        return call._replace(run=run)

    def judge(self, is_epoch_over: bool = False) -> None:
        """Collective."""
        if self._is_judged or len(self._marks) < (1 if is_epoch_over else _PASSES):
            return
        self._is_judged = True
        first, *others = self._run.comm.at("backward()").gather(self._marks)
        pairs = (pair for other in others for pair in zip(first, other, strict=False))
        is_telling = any(first) and all(map(math.isfinite, first))
        if is_telling and all(math.isclose(*pair, rel_tol=1e-6) for pair in pairs):
            raise mistake(
                f"All {self._run.comm.size} workers train on the same batches, because no loader "
                "is prepared. Write `loader = trial.prepare(loader)`, and loop over what it "
                "returns. Or give each its own data by trial.world_rank, or set num_workers=1."
            )


def _mark(tensor: torch.Tensor) -> float:
    """It depends on the values' places too, since a symmetric gradient's norm may not differ."""
    values = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach().flatten()
    values = values[:: len(values) // 4096 + 1].cpu()
    values = (values.abs() if values.is_complex() else values).double()
    return float(values @ torch.arange(1, len(values) + 1, device="cpu").double().cos())
