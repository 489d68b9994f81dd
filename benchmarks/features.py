"""Times each feature beside the fastest peer that installs with pip, and checks that their answers agree.

    pip install ".[bench]" && python benchmarks/features.py [WORD ...]

Each side runs in a process of its own. "first" runs from its first import to its first answer; "repeat" is the
median of three more calls. Making the data is not timed.
"""

import json
import statistics
import subprocess
import sys
import time
import warnings

import numpy as np
from cases import CASES


def measure(name, side):
    warnings.simplefilter("ignore")
    way = getattr(CASES[name](), side)
    start = time.perf_counter()
    job = way()
    answer, times = job(), [time.perf_counter() - start]
    for _ in range(3 if times[0] < 5 else 1):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    print(json.dumps([times[0], statistics.median(times[1:]), [float(x) for x in answer]]))


def in_own_process(name, side):
    done = subprocess.run([sys.executable, __file__, "--one", name, side], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main(words):
    print("| Job | Peer | First, s | Peer's | Ratio | Repeat, s | Peer's | Ratio |\n|---|---|---|---|---|---|---|---|")
    for name in (name for name in CASES if not words or any(word in name for word in words)):
        (*ours, answer), (*theirs, expected) = (in_own_process(name, side) for side in ("ours", "peer"))
        case = CASES[name]()
        cells = [f"{a:.3g} | {b:.3g} | {b / a:.1f}" for a, b in zip(ours, theirs, strict=True)]
        differ = (
            "" if np.allclose(answer, expected, rtol=case.rtol, atol=0) else f" ANSWERS DIFFER: {answer}, {expected}"
        )
        print(f"| {name} | {case.peer_name} | {' | '.join(cells)} |{differ}", flush=True)


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--one"] else main(sys.argv[1:])
