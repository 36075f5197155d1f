"""One command for a borrowed GPU: python -m benchmarks.recipe

It times each step of `coco_cavp`, lists the costliest kernels, adds up the recipe's hours, checks
the steps against the plain equations in float32, times those, and tries compiler flags. Each trial
is a process of its own, because XLA reads its flags once. Trials that the limit cuts off are named.
"""

import argparse
import os
import subprocess
import sys
import time

_COMMAND_BUFFERS = (
    "--xla_gpu_enable_command_buffer=+WHILE --xla_gpu_graph_min_graph_size=1 "
    "--xla_gpu_command_buffer_unroll_loops=true"
)
# A title, the words for `benchmarks.trial`, and XLA's flags. The flags are tried on one step only.
TRIALS = (
    ("The steps", "time", ""),
    ("Beside the plain equations in float32", "check", ""),
    ("Without the fast path", "time-all --set runtime.fast_path=false", ""),
    ("With loops in command buffers", "time-one", _COMMAND_BUFFERS),
    (
        "With cuBLAS's products in place of Triton's",
        "time-one",
        "--xla_gpu_enable_triton_gemm=false",
    ),
    ("With the scans unrolled twice", "time-one --unroll 2", ""),
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipe", description=__doc__)
    parser.add_argument("--minutes", type=float, default=7.8, help="the limit for all trials")
    options, for_trials = parser.parse_known_args()  # --images and --set, as in `benchmarks`.
    deadline = time.monotonic() + 60 * options.minutes
    unfinished = []
    for title, words, flags in TRIALS:
        print(f"\n# {title} {flags}", flush=True)
        command = [sys.executable, "-m", "benchmarks.trial", *words.split(), *for_trials]
        environment = os.environ | {
            "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()
        }
        try:
            subprocess.run(
                command, env=environment, timeout=deadline - time.monotonic(), check=True
            )
        except subprocess.TimeoutExpired:
            unfinished.append(f"{title}: cut off. Raise --minutes.")
        except subprocess.CalledProcessError:
            unfinished.append(f"{title}: failed.")
    print(*unfinished, sep="\n")
    return 1 if unfinished else 0


if __name__ == "__main__":
    sys.exit(main())
