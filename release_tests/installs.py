"""The last commit installs into a clean venv, and runs the demo, its report and a script there.

By default from a wheel, an sdist and a git URL. With --extras, each extra is installed alone and
imported instead. With --oldest, it installs the lowest version of each
dependency that setup.py admits, and the test suite runs too.
"""

import argparse
import email
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from local_ray import keep_ray_local

ROOT = Path(__file__).resolve().parent.parent
#: For each extra, what it must make importable.
EXTRAS = {
    "demo": "sklearn",
    "optuna": "ray.tune.search.optuna, optuna.importance, sklearn",
    "lightning": "tune_sgd.lightning.runner",
    "huggingface": "tune_sgd.huggingface.runner",
    "mosaic": "tune_sgd.mosaic.runner",
    "test": "pytest, hypothesis",
}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, text=True, capture_output=True)
    if done.returncode:
        sys.exit(f"{done.stdout}\n{done.stderr}\nFailed: {' '.join(map(str, command))}")
    return done.stdout


def lowest_versions(wheel):
    with zipfile.ZipFile(wheel) as archive:
        name = next(name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        needs = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist")
    bounds = (re.match(r"([\w-]+).*>=([\d.]+)", need) for need in needs if "extra ==" not in need)
    return [f"{bound[1]}=={bound[2]}" for bound in bounds]


def install(python, folder, *requirements):
    """Returns the new venv's folder of programs."""
    folder.mkdir()
    run(python, "-m", "venv", "venv", cwd=folder)
    run(folder / "venv/bin/pip", "install", *requirements, cwd=folder)
    return folder / "venv/bin"


def try_out(programs, clone):
    folder = programs.parent.parent
    home = run(programs / "python", "-c", "import tune_sgd; print(*tune_sgd.__path__)", cwd=folder)
    assert Path(home.strip()).is_relative_to(folder), home
    assert Path(home.strip(), "py.typed").exists()
    output = run(programs / "python", clone / "examples/digits_sweep.py", cwd=folder)
    accuracy = float(re.search(r"Test accuracy: ([\d.]+)%", output)[1])
    assert accuracy >= 95, output
    run(programs / "tune-sgd", "report", "results/digits", "--output=report.html", cwd=folder)
    assert "val_loss" in (folder / "report.html").read_text()
    project = shutil.copytree(clone / "examples/script", folder / "script")
    output = run(programs / "tune-sgd", "run", "sweep.yaml", "--budget=12", cwd=project)
    assert "Its command:" in output, output
    assert "12" in run(programs / "tune-sgd", "status", "results/sweep", cwd=project)
    print(f"{folder.name}: {accuracy}% test accuracy, a report, and a swept script", flush=True)


def try_extras(wheel, scratch):
    for extra, modules in EXTRAS.items():
        programs = install(sys.executable, scratch / extra, f"{wheel}[{extra}]")
        run(programs / "pip", "check", cwd=scratch)
        run(programs / "python", "-c", f"from tune_sgd import *; import {modules}", cwd=scratch)
        shutil.rmtree(scratch / extra)
        print(f"[{extra}] installs alone", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--oldest", metavar="PYTHON", help="the oldest Python that setup.py admits")
    parser.add_argument("--extras", action="store_true")
    oldest = (args := parser.parse_args()).oldest
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as scratch:
        scratch = Path(scratch)
        clone = scratch / "clone"
        run("git", "clone", ROOT, clone, cwd=scratch)
        run(sys.executable, "-m", "build", cwd=clone)
        (wheel,), (sdist,) = clone.glob("dist/*.whl"), clone.glob("dist/*.tar.gz")
        if args.extras:
            return try_extras(wheel, scratch)
        if oldest:
            tools = ["omegaconf", "optuna", "tensorboard", "torchmetrics"]
            wanted = {"oldest": [f"{wheel}[test]", *lowest_versions(wheel), *tools]}
        else:
            sources = {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}
            wanted = {name: ["-c", clone / "constraints.txt", s] for name, s in sources.items()}
        python = oldest or sys.executable
        venvs = [
            install(python, scratch / name, *each, "scikit-learn") for name, each in wanted.items()
        ]
        # Only now, since pip may have settings in the real HOME.
        keep_ray_local()
        for programs in venvs:
            try_out(programs, clone)
        if oldest:
            print(run(venvs[0] / "python", "-m", "pytest", "-q", cwd=clone))


if __name__ == "__main__":
    main()
