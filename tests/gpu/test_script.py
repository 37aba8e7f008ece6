"""release_tests/gpu.py on the CPU, so that it is in working order when a GPU is at hand."""

import importlib.util
import subprocess
import sys

import pytest

from tests.conftest import ROOT


def run_without_ray(tmp_path, *options):
    (tmp_path / "ray.py").write_text("raise ImportError('The GPU script must not need Ray.')")
    command = [sys.executable, ROOT / "release_tests" / "gpu.py", "--device=cpu", *options]
    # The script sets the path of its own replicas, so the stand-in for Ray goes in front of that.
    start = f"import runpy, sys; sys.path[:0] = {[str(tmp_path), str(command[1].parent)]}; "
    start += "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", start, *command[1:]], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return [line.split()[1].rstrip(",:") for line in done.stdout.splitlines() if "skipped " in line]


@pytest.mark.release
@pytest.mark.frameworks
@pytest.mark.timeout(480)
def test_every_check_passes(tmp_path):
    skipped = ["sync_batch_norm", "peak_memory_is_each_trials_own", "composer"]
    assert run_without_ray(tmp_path) == skipped


@pytest.mark.skipif(importlib.util.find_spec("composer") is None, reason="needs Composer")
def test_the_check_of_composer_passes(tmp_path):
    assert run_without_ray(tmp_path, "--only", "composer") == []
