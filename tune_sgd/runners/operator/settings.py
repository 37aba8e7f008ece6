"""The operator runner's settings. They import no torch, since the coordinator reads them."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tune_sgd.settings.checks import accepts, check_count, function_of, refuse
from tune_sgd.settings.declaration import borrowed, setting
from tune_sgd.settings.groups import PoolSettings, RunSettings, TrainingSettings, TrialSettings

Creator = Callable[..., Any]


def _check_loss_creator(name: str, value: Any) -> Any:
    is_loss_class = isinstance(value, type) and accepts(value, 0)
    return value if is_loss_class else function_of("config")(name, value)


def _check_operator_class(name: str, value: Any) -> Any:
    # By name, because importing the class would import torch.
    if not isinstance(value, type) or all(c.__name__ != "TrainingOperator" for c in value.__mro__):
        fix = "Give a subclass of tune_sgd.TrainingOperator, not an instance."
    elif not accepts(value, 0):
        fix = "Its __init__ needs arguments: override setup(config) instead."
    else:
        return value
    raise refuse(name, value, fix)


@dataclass(frozen=True)
class Creators:
    """The user's functions that build a run from its config."""

    model_creator: Creator | None = setting(None, function_of("config"), code=True, required=True)
    """``f(config)``: a module, or a list or tuple of them."""
    data_creator: Creator | None = setting(
        None, function_of("config"), code=True, required=True, apart_with="data_keys"
    )
    """``f(config)``: ``train`` or ``(train, validation)``, each a ``Dataset``, ``IterableDataset``
    or ``DataLoader``. It runs first, and the other creators see what it adds to ``config``."""
    optimizer_creator: Creator | None = setting(
        None, function_of("model", "config"), code=True, shown='SGD at ``config.get("lr", 0.01)``'
    )
    """``f(model, config)``: one optimizer or several. Without ``loss_creator`` it may return
    ``(criterion, optimizer)``."""
    loss_creator: Creator | None = setting(
        None, _check_loss_creator, code=True, shown="the output's ``loss``, else MSE"
    )
    """A loss class, or ``f(config)``."""
    _: KW_ONLY
    scheduler_creator: Creator | None = setting(None, function_of("optimizer", "config"), code=True)
    """``f(optimizer, config)``: one scheduler, several, or ``None``."""
    training_operator_cls: type | None = setting(
        None, _check_operator_class, code=True, shown="``TrainingOperator``"
    )
    """See `Operators <operators.rst>`__."""


@dataclass(frozen=True, kw_only=True)
class TrainerSettings(PoolSettings, TrainingSettings, RunSettings, Creators):
    """What `PyTorchTrainer` takes."""

    runner = "tune_sgd.runners.operator.runner:OperatorRunner"

    virtual_workers: int | None = setting(None, check_count, flat=False)
    """Learns and reports what this many workers would, on any number of real ones up to it. See
    `Using idle workers <workers.rst>`__. In a trial's config it goes under the key
    ``"tune_sgd"``."""
    check: bool = borrowed(TrialSettings, "check")


@dataclass(frozen=True, kw_only=True)
class OperatorSettings(TrialSettings, TrainerSettings):
    """What a trial takes."""

    steps_per_iteration: int | None = setting(None, check_count, shown="an epoch")
    """Each iteration goes on where the last one stopped."""
    validation_steps: int | None = setting(None, check_count, shown="all")
    """Always the first batches, so that scores compare."""

    def for_rehearsal(self, batches: int) -> dict[str, Any]:
        # The parameter server leaves no rank with the whole gradient.
        strategy = "ddp" if self.strategy == "ps" else self.strategy
        steps = self.steps_per_iteration and min(self.steps_per_iteration, batches)
        return {"strategy": strategy, "steps_per_iteration": steps}
