"""The shared memory in which a loader subprocess hands over its batches.

torch gives each block a name in /dev/shm for an instant, and a kill in that instant leaves the file
there until the machine restarts. These blocks never have a name.
"""

import os
import sys
import tempfile
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import UntypedStorage
from torch.multiprocessing.reductions import reduce_storage
from torch.utils.data import get_worker_info

_DIRECTORY = "/dev/shm"
#: A larger storage may be a whole dataset, for which there may be no room twice.
_MOST_COPIED_BYTES = 256 << 20


def use_nameless_blocks() -> None:
    """Patches torch for this process and its forks. Never call it in the user's own process."""
    if sys.platform == "linux":
        UntypedStorage._new_using_fd_cpu = staticmethod(_nameless_block)  # type: ignore[assignment]
        ForkingPickler.register(UntypedStorage, _reduce_storage)


def _nameless_block(size_bytes: int) -> Any:
    if not size_bytes:
        return UntypedStorage(0)
    with tempfile.TemporaryFile(buffering=0, dir=_DIRECTORY) as file:
        try:
            # Claimed now: touching a page that does not fit would end the process with SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size_bytes)
        except OSError as error:
            raise RuntimeError(
                f"{_DIRECTORY} cannot hold a batch's {size_bytes:,} bytes ({error.strerror}). In "
                "Docker, raise --shm-size. Or lower the DataLoader's num_workers."
            ) from error
        mapped = UntypedStorage._new_shared_fd_cpu  # type: ignore[attr-defined]
        return mapped(file.fileno(), size_bytes)


def _reduce_storage(storage: Any) -> Any:
    if get_worker_info() is None:
        return reduce_storage(storage)  # Other senders may count on sharing, which a copy ends.
    # A storage that is sent a second time backs many batches, so torch may move it once instead.
    is_new = not hasattr(storage, "tune_sgd_sent") and storage.nbytes() <= _MOST_COPIED_BYTES
    if is_new and storage.device.type == "cpu" and not storage.is_shared():
        storage.tune_sgd_sent = True
        storage = UntypedStorage._new_shared(storage.nbytes()).copy_(storage)
    return reduce_storage(storage)
