"""A differential fuzzer over the public API: `python tests/run_fuzzer.py --cases 500000`.

Case n is drawn from the seed n alone, so `--first n --cases 1` repeats it. Each case must give the
reference result or, if an argument was corrupted, an exception that names it.
"""

import argparse
import collections
import faulthandler
import sys
import time
import traceback
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "bench"))

import fastexp
from fuzz.cases import run_case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    args = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("error", RuntimeWarning)
    counts = collections.Counter()
    for seed in range(args.first, args.first + args.cases):
        try:
            counts[run_case(seed)] += 1
        except Exception:
            counts["failed"] += 1
            print(f"case {seed} failed on {fastexp.get_backend()}:", traceback.format_exc(-2))
        if (seed + 1) % 10_000 == 0:
            print(f"reached case {seed + 1}", file=sys.stderr, flush=True)
    print(f"{args.cases} cases, {counts['failed']} failed, {time.process_time():.0f} s of CPU time")
    print(", ".join(f"{name} {count}" for name, count in counts.most_common()))
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
