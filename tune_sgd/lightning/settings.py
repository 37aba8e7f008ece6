"""The Lightning runner's settings. They import neither Lightning nor torch."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tune_sgd.runners.framework.settings import FrameworkSettings, advice_for
from tune_sgd.settings.checks import check_dict, check_flag, function_of
from tune_sgd.settings.declaration import setting

_Creator = Callable[[dict[str, Any]], Any]


def _check_trainer_config(name: str, value: Any) -> Any:
    return (function_of("config") if callable(value) else check_dict)(name, value)


@dataclass(frozen=True)
class LightningSettings(FrameworkSettings):
    """What `tune_sgd.lightning.as_trainable` takes."""

    runner = "tune_sgd.lightning.runner:LightningRunner"
    keyword_hint = "A keyword of Trainer goes inside trainer_config. "
    advice = advice_for("LightningModule", "self.trainer.default_root_dir")

    module_creator: _Creator | None = setting(None, function_of("config"), code=True, required=True)
    """``f(config)``: a ``LightningModule``."""
    data_creator: _Creator | None = setting(
        None, function_of("config"), code=True, shown="the module's loaders"
    )
    """``f(config)``: a ``LightningDataModule``, a loader, or the tuple ``(train, validation)``."""
    _: KW_ONLY
    trainer_config: Mapping[str, Any] | _Creator | None = setting(
        None, _check_trainer_config, code=True, shown="``{}``"
    )
    """Keywords for ``Trainer``, or ``f(config)`` that returns them."""
    shard_validation: bool | None = setting(
        None, check_flag, shown="if your code calls ``all_reduce``"
    )
    """Whether the ranks take turns at the validation batches. Otherwise each runs them all."""
