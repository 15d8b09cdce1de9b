"""Run Python with these arguments, then print its seconds and peak gigabytes to stderr.

A child process inherits its parent's peak memory, so it must be started from a small process such as this one.
"""

import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    start = time.perf_counter()
    status = subprocess.call([sys.executable, *sys.argv[1:]])
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"\n{time.perf_counter() - start} {peak / 1e9}", file=sys.stderr)
    sys.exit(status)
