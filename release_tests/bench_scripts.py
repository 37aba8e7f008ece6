"""32 short trials of a script, beside one new process for each, as W&B's agent and Hydra start."""

import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import common

TRIALS = 32
AT_ONCE = 2
RATES = [round(1e-3 * (1 + n), 3) for n in range(TRIALS)]
FILE = f"""
program: train.py
method: grid
metric: {{name: val_loss}}
parameters: {{epochs: {{value: 3}}, lr: {{values: {RATES}}}}}
tune_sgd: {{metrics: {{val_loss: 'Average loss: (.*)'}}, max_concurrent_trials: {AT_ONCE}}}
"""


def python(folder, *words):
    command = ["env", "OMP_NUM_THREADS=1", sys.executable, *words]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        ignored = shutil.ignore_patterns("results")
        folder = shutil.copytree(
            common.ROOT / "examples/script", Path(scratch, "a"), ignore=ignored
        )
        (folder / "bench.yaml").write_text(FILE)
        python(folder, "train.py", "--epochs=0")  # Makes the data.
        start = time.perf_counter()
        python(folder, "-m", "tune_sgd", "run", "bench.yaml")
        middle = time.perf_counter()
        with ThreadPoolExecutor(AT_ONCE) as agents:
            list(
                agents.map(lambda lr: python(folder, "train.py", "--epochs=3", f"--lr={lr}"), RATES)
            )
        ours, theirs = middle - start, time.perf_counter() - middle
    common.print_table(["tune-sgd run, s", "a process each, s"], [[ours, theirs]])
    common.target("a process each / tune-sgd run", theirs / ours, least=2)
    common.finish()


if __name__ == "__main__":
    main()
