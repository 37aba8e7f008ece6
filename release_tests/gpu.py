"""Checks tune_sgd on this machine's GPUs against plain PyTorch, and times its step.

It needs no Ray and no network: the replicas are plain processes. One GPU is enough, and a second
adds NCCL between two ranks. With --device cpu the same code runs small.
"""

import argparse
import os
import sys
import time
import traceback

# Or asking whether there is a GPU would start CUDA, which a forked replica could then not use.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import common
import torch
from on_gpu import checks, runners, step_times
from on_gpu.machine import Machine, SkippedError

CHECKS = {check.__name__: check for check in (*checks.ALL, *runners.ALL, *step_times.ALL)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS, metavar="CHECK")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU here. Try --device cpu.")
    machine, failed = Machine(args.device), []
    print(f"torch {torch.__version__} on {machine}", flush=True)
    for name in args.only:
        start = time.perf_counter()
        try:
            CHECKS[name](machine)
            print(f"passed  {name}, in {time.perf_counter() - start:.1f} s", flush=True)
        except SkippedError as reason:
            print(f"skipped {name}: {reason}", flush=True)
        except Exception:
            print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")
    common.finish()


if __name__ == "__main__":
    main()
