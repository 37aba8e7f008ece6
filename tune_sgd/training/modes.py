"""Tracking train and eval mode and `requires_grad`, which a `state_dict` does not hold."""

from collections.abc import Mapping, Sequence

from torch import nn

from tune_sgd.checkpoint.weights import bare_name


class Modes:
    """Puts the models in train mode, except for the parts that the user means to stay in eval mode.

    Two kinds stay: frozen parts in eval mode, and single layers built in eval mode inside a module
    that trains. Eval mode alone shows no intent, since pretrained models are loaded in it.
    """

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._models = models
        self._training = False
        self._frozen = [part for model in models for part in _frozen_in_eval(model)]
        self._layers = [
            layer
            for model in models
            for parent in model.modules()
            for layer in parent.children()
            if parent.training and not layer.training and next(layer.children(), None) is None
        ]
        self._built = self._flags()

    def set(self, training: bool) -> None:
        self._follow()
        self._training = training
        for model in self._models:
            model.train(training)
        for module in (*self._frozen, *self._layers) if training else ():
            module.eval()

    def changed(self) -> dict[str, bool]:
        """The flags that are no longer as the creators built them."""
        self._follow()
        flags = self._flags().items()
        return {name: flag for name, flag in flags if flag != self._built.get(name, flag)}

    def load(self, changed: Mapping[str, bool]) -> None:
        flags = self._built | dict(changed)
        self._frozen = []
        self._training = False
        for name, part in self._parts().items():
            if isinstance(part, nn.Parameter):
                part.requires_grad_(flags.get(name, part.requires_grad))
            elif flags.get(name):
                self._frozen.append(part)

    def _follow(self) -> None:
        """Takes note of what the user has frozen or unfrozen since the last call."""
        kept = [module for module in self._frozen if _is_frozen(module)]
        # An unfrozen part may still have frozen layers, such as its BatchNorm.
        thawed = [module for module in self._frozen if module not in kept]
        kept += [part for module in thawed for part in module.modules() if _is_frozen(part)]
        for model in self._models:
            if self._training and model.training:
                inside = set(model.modules())
                kept = [*(each for each in kept if each not in inside), *_frozen_in_eval(model)]
        self._frozen = kept

    def _parts(self) -> dict[str, nn.Module | nn.Parameter]:
        return {
            f"{index}:{bare_name(name)}": part
            for index, model in enumerate(self._models)
            for name, part in (*model.named_modules(), *model.named_parameters())
        }

    def _flags(self) -> dict[str, bool]:
        """For a parameter, whether it trains. For a module, whether it stays in eval mode."""
        frozen = set(self._frozen)
        return {
            name: part.requires_grad if isinstance(part, nn.Parameter) else part in frozen
            for name, part in self._parts().items()
        }


def in_eval_mode(models: Sequence[nn.Module]) -> list[str]:
    """The names of the modules that are in eval mode now, for a loop that sets the modes itself."""
    return [name for name, module in named_modules(models).items() if not module.training]


def set_eval_mode(models: Sequence[nn.Module], names: Sequence[str]) -> None:
    """Puts these modules in eval mode, and all others in train mode."""
    chosen = set(names)
    for name, module in named_modules(models).items():
        module.training = name not in chosen


def named_modules(models: Sequence[nn.Module]) -> dict[str, nn.Module]:
    return {
        f"{index}:{bare_name(name + '.')}": module
        for index, model in enumerate(models)
        for name, module in model.named_modules()
    }


def _is_frozen(module: nn.Module) -> bool:
    parameters = list(module.parameters())
    has_state = parameters or next(module.buffers(), None) is not None
    return bool(has_state) and not any(parameter.requires_grad for parameter in parameters)


def _frozen_in_eval(module: nn.Module, is_top: bool = True) -> list[nn.Module]:
    if not module.training and _is_frozen(module):
        return [module]
    # Deep inside a pretrained model, as between LoRA's adapters, eval mode shows no intent.
    if not module.training and not is_top:
        return []
    return [part for child in module.children() for part in _frozen_in_eval(child, False)]
