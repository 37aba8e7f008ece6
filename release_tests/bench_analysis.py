"""Loading large sweeps, beside Tune's ExperimentAnalysis. Each load runs in a new process.

One real trial of 100 iterations is copied under new ids, so that the files are as Tune writes them.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import common
import ray
from ray import tune

from tests import toys
from tune_sgd import PyTorchTrainer

LOAD = """
import resource, sys, time
{imports}
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
before, start = peak(), time.perf_counter()
rows = {rows}
print(time.perf_counter() - start, peak() - before, rows)
"""
OURS = LOAD.format(
    imports="from tune_sgd import load_experiment", rows="len(load_experiment(sys.argv[1]).history)"
)
TUNES = LOAD.format(
    imports="from ray.tune import ExperimentAnalysis",
    rows="sum(map(len, ExperimentAnalysis(sys.argv[1]).trial_dataframes.values()))",
)


def one_trial(folder):
    common.start_ray(num_cpus=1)
    analysis = tune.run(
        PyTorchTrainer.as_trainable(**toys.REGRESSION, num_workers=0, steps_per_iteration=1),
        config={"lr": 0.01234, "width": 8},
        stop={"training_iteration": 100},
        storage_path=folder,
        trial_dirname_creator=lambda trial: trial.trial_id,
        verbose=0,
    )
    ray.shutdown()
    return Path(analysis.trials[0].path)


def multiply(trial, folder, count):
    (state_file,) = trial.parent.glob("experiment_state*")
    state = json.loads(state_file.read_text())
    texts = {name: (trial / name).read_text() for name in ("result.json", "tune_sgd_history.jsonl")}
    (record,), state["trial_data"] = state["trial_data"], []
    for number in range(count):
        # As long as the real id, which is inside pickles too.
        name = f"{number:0{len(trial.name)}}"

        def renamed(text, name=name, number=number):
            text = text.replace(trial.name, name).replace(
                trial.name.encode().hex(), name.encode().hex()
            )
            text = text.replace("0.01234", f"{10 ** (-1 - 3 * (number * 0.618 % 1)):.6f}")
            text = text.replace('"val_loss": 0.', f'"val_loss": {number % 7}.{number % 10}')
            return re.sub('"stint": "', f'"stint": "{name}', text)

        (folder / name).mkdir(parents=True)
        for file, text in texts.items():
            (folder / name / file).write_text(renamed(text))
        state["trial_data"].append([renamed(part) for part in record])
    (folder / state_file.name).write_text(json.dumps(state))
    return folder


def load(script, folder, trials):
    output = subprocess.check_output([sys.executable, "-c", script, folder], text=True)
    seconds, mib, rows = map(float, output.split())
    assert rows == 100 * trials
    return seconds, mib


def main():
    with tempfile.TemporaryDirectory() as scratch:
        trial = one_trial(scratch)
        small, large = (multiply(trial, Path(scratch, str(n)), n) for n in (1000, 10_000))
        ours, tunes, tenfold = (
            load(OURS, small, 1000),
            load(TUNES, small, 1000),
            load(OURS, large, 10_000),
        )
        rows = [
            ["load_experiment, 1,000", *ours],
            ["ExperimentAnalysis, 1,000", *tunes],
            ["load_experiment, 10,000", *tenfold],
        ]
        common.print_table(["trials of 100 iterations", "s", "MiB"], rows)
        common.target("seconds for 1,000 trials", ours[0], most=10)
        common.target("time / ExperimentAnalysis", ours[0] / tunes[0], most=1)
        common.target("time for ten times the trials", tenfold[0] / ours[0], most=11)
        common.target("memory for ten times the trials", tenfold[1] / ours[1], most=11)
        page = common.ROOT / "build" / "large_report.html"
        subprocess.run(
            [sys.executable, "-m", "tune_sgd", "report", large, "--output", page],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        common.target(f"MB of {page.name}, for 10,000 trials", page.stat().st_size / 1e6, most=5)
    common.finish()


if __name__ == "__main__":
    main()
