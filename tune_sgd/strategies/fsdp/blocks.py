"""Choosing FSDP's blocks: the modules whose weights are gathered together while they run."""

import collections
from collections.abc import Iterator, Sequence

from torch import nn

from tune_sgd.errors import SettingsError
from tune_sgd.utils.meta_init import holders_of

#: Module classes, or their names.
Wrap = Sequence[type | str]


def blocks_of(model: nn.Module, wrap: Wrap) -> list[nn.Module]:
    """The blocks, inner ones first as `fully_shard` needs. The roots take all other weights."""
    roots = list(_roots(model))
    chosen = {m for m in model.modules() if matches(m, wrap)} if wrap else set(_repeated(model))
    # A tied weight must be gathered wherever it is used, so it belongs to a block around all uses.
    weights = (each for p, each in holders_of(model).items() if isinstance(p, nn.Parameter))
    ties = [{module for module, _ in each} for each in weights if len(each) > 1]

    def splits_a_tie(block: nn.Module) -> bool:
        inside = set(block.modules())
        return any(not tie.isdisjoint(inside) and not tie <= inside for tie in ties)

    shared = collections.Counter(p for root in roots for p in root.parameters())
    if any(count > 1 for count in shared.values()) or (len(shared) < len(list(model.parameters()))):
        raise SettingsError(
            f"strategy='fsdp' gathers weights when their module is called, but the "
            f"{type(model).__name__} has no forward, and holds weights itself or in several of its "
            "parts. Put the parts in a module with a forward."
        )
    inner = [
        module
        for module in reversed(list(model.modules()))
        if module in chosen and module not in roots and _is_callable(module)
        if not splits_a_tie(module)
    ]
    return [block for block in (*inner, *roots) if any(True for _ in block.parameters())]


def matches(module: nn.Module, wrap: Wrap) -> bool:
    # Matches even classes by name: a script's class is pickled by value, so its copies differ.
    names = {each if isinstance(each, str) else each.__name__ for each in wrap}
    return any(kind.__name__ in names for kind in type(module).__mro__)


def _roots(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that can be called."""
    if _is_callable(model):
        yield model
    else:
        for child in model.children():
            yield from _roots(child)


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that stand in a list beside another of their class."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    counts = collections.Counter(map(type, module.children()))
    for child in module.children():
        if is_list and counts[type(child)] > 1:
            yield from _roots(child)
        else:
            yield from _repeated(child)


def _is_callable(module: nn.Module) -> bool:
    # False for torch.compile's wrapper, whose class has no forward. The module inside it counts.
    return type(module).forward is not nn.Module.forward
