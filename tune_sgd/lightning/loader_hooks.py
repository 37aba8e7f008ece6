"""`LoaderHooks`: calls hooks such as `train_dataloader` so that a resume gets the same loaders."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tune_sgd.lightning.internals import TrainerInternals
from tune_sgd.lightning.settings import LightningSettings
from tune_sgd.runners.framework.fit import Fit
from tune_sgd.utils.seeding import derive_seed, isolated_rng


class LoaderHooks:
    """A hook may read the epoch and attributes, so a resume repeats its last call with those."""

    def __init__(
        self, fit: Fit[LightningSettings], trainer: Any, loops: TrainerInternals, seed: int
    ) -> None:
        #: "training" or "validation", while Lightning is asking for such loaders.
        self.role: str | None = None
        #: How many it has been given in this call.
        self.count = 0
        self._fit = fit
        self._trainer = trainer
        self._loops = loops
        self._seed = seed
        #: By role, the epoch of the last call.
        self._epochs: dict[str, int] = {}
        self._saved = (fit.saved_trainer or {}).get("loader_hooks")
        self._is_repeating = False
        loops.around_loader_hooks(self._calling)

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self._epochs, "reloads": self._loops.reload_epochs()}

    def repeat(self) -> None:
        """Collective. Builds the loaders that were in use at the checkpoint."""
        if self._saved is None:
            return
        attributes = self._fit.attributes
        self._is_repeating = True
        for role, epoch in self._saved["epochs"].items():
            if self._epochs.get(role) != epoch or role in attributes.remembered:
                with attributes.as_remembered(role), self._loops.at_epoch(epoch):
                    self._loops.reload(role)
        self._loops.set_reload_epochs(self._saved["reloads"])
        self._is_repeating = False

    @contextmanager
    def _calling(self, role: str) -> Iterator[None]:
        fit = self._fit
        if not self._loops.needs_loaders(role):
            yield
            return
        # A resumed fit begins as the first one did, since its attributes are not yet restored.
        is_first = self._saved is not None and not fit.has_begun and not self._is_repeating
        epoch = 0 if is_first else self._trainer.current_epoch
        self._epochs[role] = epoch
        if fit.has_begun:
            fit.attributes.remember(role)
        self.role = role
        self.count = 0
        seed = derive_seed(
            self._seed, epoch * bool(self._trainer.reload_dataloaders_every_n_epochs)
        )
        with isolated_rng(seed), self._loops.at_epoch(epoch):
            yield
        self.role = None
