import os
import platform
import subprocess
import sys

import pytest

STEPS = """
import resource
from tune_sgd.pool.process import keep_freed_memory

keep_freed_memory()
for step in range(5):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [b"x" * 1_000_000 for layer in range(30)]
    del activations
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def page_faults(**environment):
    return int(subprocess.check_output([sys.executable, "-c", STEPS], env=os.environ | environment))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_step_faults_no_pages_in_unless_the_user_tunes_malloc():
    assert page_faults() < 10 < page_faults(MALLOC_TRIM_THRESHOLD_="131072")
