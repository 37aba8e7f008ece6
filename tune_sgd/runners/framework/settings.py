"""The settings that frameworks' runners share. They import no torch."""

from collections.abc import Mapping
from dataclasses import dataclass

from tune_sgd.runners.function.settings import FunctionSettings
from tune_sgd.settings.declaration import borrowed
from tune_sgd.settings.groups import Advice, DataSettings, PoolSettings, RunSettings, TrialSettings


def advice_for(owner: str, folder: str) -> Advice:
    """`owner` is the user's class that may have the method `loss_weight`."""
    weigh = f"give your {owner} a method loss_weight(self, batch) that returns"
    return Advice(
        loss_weight=weigh,
        summed_loss=f" Or {weigh} 'sum'.",
        lost_state="Keep it in plain attributes of the model or of a callback.",
        shared_file=f"Write under {folder}.",
    )


@dataclass(frozen=True, kw_only=True)
class FrameworkSettings(TrialSettings, PoolSettings, RunSettings):
    """What the trials of both Lightning and transformers take."""

    has_flat_names = False

    worst: Mapping[str, float] | None = borrowed(FunctionSettings, "worst")
    sync_batch_norm: bool | None = borrowed(FunctionSettings, "sync_batch_norm")
    data_seed: int = borrowed(DataSettings, "data_seed")
