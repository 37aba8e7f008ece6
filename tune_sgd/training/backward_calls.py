"""Intercepting the user's calls of `backward()`.

No hook of torch's is given the loss, or runs once the whole pass is over and outside its autocast.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch


class Backward(NamedTuple):
    """One call, which has not run yet."""

    run: Callable[[], None]
    #: None if the call is on several tensors, or on one that is no scalar.
    loss: torch.Tensor | None
    retains_graph: bool
    creates_graph: bool


_Handler = Callable[[Backward], None]
#: By thread. None while that thread is in a backward pass, where activation checkpointing calls
#: `backward()` again.
_handlers: dict[int, _Handler | None] = {}
_originals: list[Callable[..., None]] = []
_lock = threading.Lock()


@contextmanager
def intercepting(handler: _Handler) -> Iterator[None]:
    """Gives this thread's calls to `handler`, which must run each."""
    thread = threading.get_ident()
    with _lock:
        if not _originals:
            _originals.append(torch.autograd.backward)
            torch.autograd.backward = _wrapped(_originals[0])
        _handlers[thread] = handler
    try:
        yield
    finally:
        # No lock: the garbage collector may close an abandoned loop while this thread holds it.
        if _handlers.get(thread) is handler:
            del _handlers[thread]
        if not _handlers and _lock.acquire(blocking=False):
            if _originals and not _handlers:
                torch.autograd.backward = _originals.pop()
            _lock.release()


def _wrapped(original: Callable[..., None]) -> Any:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        run = functools.partial(
            original, tensors, grad_tensors, retain_graph, create_graph, *args, **kwargs
        )
        thread = threading.get_ident()
        if (handler := _handlers.get(thread)) is None:
            return run()
        loss = tensors if isinstance(tensors, torch.Tensor) and tensors.numel() == 1 else None
        _handlers[thread] = None
        try:
            return handler(Backward(run, loss, bool(retain_graph), create_graph))
        finally:
            _handlers[thread] = handler

    return backward
