"""The PBT example learns Fashion-MNIST."""

import tempfile
from pathlib import Path

import common
import fashion_pbt

if __name__ == "__main__":
    common.start_ray(num_cpus=2)
    with tempfile.TemporaryDirectory() as folder:
        accuracy = fashion_pbt.main(["--population=4", "--iterations=5", f"--storage={folder}"])
        assert list(Path(folder).glob("*/pbt_global.txt")), "no trial was exploited"
    common.require("test accuracy", accuracy, least=0.8)
    common.finish()
