"""Keeping the switches that a module sets as it is imported, which happens once in a process."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from types import ModuleType

from tune_sgd.training.switches import Switches
from tune_sgd.training.user_code import LIBRARIES
from tune_sgd.utils.wrapping import replaced


@contextmanager
def keeping_imported(baseline: Switches) -> Iterator[None]:
    """Inside it, what an import changes becomes part of `baseline`, and so holds for each trial."""
    original = SourceFileLoader.exec_module
    importing = threading.local()

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        package = module.__name__.partition(".")[0]
        is_known = package in LIBRARIES or package in sys.stdlib_module_names
        if is_known or getattr(importing, "is_nested", False):
            return original(loader, module)
        before = Switches()
        importing.is_nested = True
        try:
            original(loader, module)
        finally:
            importing.is_nested = False
        baseline.adopt(before, Switches())

    with replaced(SourceFileLoader, "exec_module", exec_module):
        yield
