"""Looking at the user's code that is calling, to name its line in a message."""

import linecache
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

from tune_sgd.errors import SettingsError
from tune_sgd.utils.inspection import is_installed

#: Packages whose lines are not the user's. A framework's runner adds its own.
LIBRARIES = {"tune_sgd", "torch", "ray", "tqdm", "contextlib", "threading", "warnings"}
Frames = Iterable[tuple[FrameType, int]]


def is_users_module(module: str | None) -> bool:
    """Whether it is neither Python's nor an installed library's."""
    package = str(module).partition(".")[0]
    if package == "__main__":  # In a replica that is Ray's, but the user's code comes by value.
        return True
    return package not in LIBRARIES and not is_installed(package)


def user_frames(frames: Frames | None = None) -> Iterator[tuple[FrameType, int]]:
    """The user's frames with their line numbers, innermost first. By default, the callers'."""
    for frame, line in traceback.walk_stack(sys._getframe()) if frames is None else frames:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in LIBRARIES:
            yield frame, line


def user_line(frames: Frames | None = None) -> str:
    """The user's innermost line, such as "train.py:31, `optimizer.step()`"."""
    found = list(user_frames(frames))
    # A line of an installed package will do if the user's own code is one.
    own = [each for each in found if is_users_module(each[0].f_globals.get("__name__"))]
    for frame, number in own or found:
        # A function that was pickled by value may have lost its file's name, but not its module's.
        path = frame.f_code.co_filename
        path = frame.f_globals.get("__file__", path) if path.startswith("<") else path
        place = f"{os.path.basename(path)}:{number}"
        line = linecache.getline(path, number).strip()
        return f"{place}, `{line}`" if line else place
    return "the function's end"


def mistake(message: str) -> SettingsError:
    """An error that begins with the user's line which caused it."""
    # In a framework's own backward pass, no line of the user's is running.
    return SettingsError(f"At {user_line()}: {message}" if any(user_frames()) else message)
