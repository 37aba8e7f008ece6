"""What the benchmarks and release tests share. Import it first: it keeps Ray on this machine."""

import compileall
import os
import platform
import sys
from pathlib import Path

from local_ray import keep_ray_local

keep_ray_local()
ROOT = Path(__file__).resolve().parent.parent
# So that replicas can import these scripts' helpers.
FOLDERS = [str(ROOT / "release_tests"), str(ROOT / "examples"), str(ROOT)]
sys.path[:0] = FOLDERS
os.environ["PYTHONPATH"] = os.pathsep.join(FOLDERS)
# As pip would have. Under PYTHONDONTWRITEBYTECODE, every process would compile the package anew.
compileall.compile_dir(ROOT / "tune_sgd", quiet=1)

_figures = []


def start_ray(num_cpus):
    import tune_sgd

    tune_sgd.init(num_cpus=num_cpus, logging_level="ERROR")


def print_table(header, rows):
    cells = [
        header,
        *([f"{c:.3g}" if isinstance(c, float) else str(c) for c in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)))
    print(flush=True)


def target(name, value, least=None, most=None, miss="MISSED"):
    """A goal for speed or memory. `finish` marks a miss, which fails nothing."""
    met = (least is None or value >= least) and (most is None or value <= most)
    goal = f"at least {least}" if most is None else f"at most {most}"
    _figures.append(["met" if met else miss, name, f"{value:.3g}", goal])
    print("{:6} {}: {} ({})".format(*_figures[-1]), flush=True)


def require(name, value, least=None, most=None):
    """A figure that shows a fault if it is out of bounds, so `finish` then fails."""
    target(name, value, least, most, miss="BROKEN")


def finish():
    print()
    print_table(["", "figure", "measured", "target"], _figures)
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    print(f"On {machine}.", flush=True)
    sys.exit(any(row[0] == "BROKEN" for row in _figures))
