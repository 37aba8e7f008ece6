"""Strategies: the ways from each rank's loss to the same new weights on every rank."""

from collections.abc import Sequence

from torch import nn

from tune_sgd.settings.groups import StrategySettings
from tune_sgd.strategies.base import Strategy
from tune_sgd.strategies.ddp import DDPStrategy
from tune_sgd.strategies.flat import FlatAllReduceStrategy, fits_one_bucket
from tune_sgd.strategies.parameter_server import ParameterServerStrategy


def choose_strategy(
    models: Sequence[nn.Module], ranks: int, settings: StrategySettings, user_steps: bool
) -> type[Strategy]:
    """`user_steps` says that an operator may call `backward()` itself."""
    if ranks == 1:
        return Strategy
    if settings.strategy == "ps":
        return ParameterServerStrategy
    if settings.strategy == "fsdp":
        # Imported late, because torch's FSDP is slow to import.
        from tune_sgd.strategies.fsdp.strategy import FSDPStrategy

        return FSDPStrategy
    is_small = not user_steps and fits_one_bucket(models, settings)
    return FlatAllReduceStrategy if is_small else DDPStrategy
