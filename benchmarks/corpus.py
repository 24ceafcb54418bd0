"""Runs another project's pytest suite under clfreq: are the outcomes the same, and are its kernels analysed?

    python benchmarks/corpus.py -- /its/venv/bin/python -m pytest test

Without a GPU, run it with CLFREQ_NVML=sim:a100-sxm4-80gb. On a real one, set CLFREQ_MODE=observe.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


def outcomes(command: list[str], results: Path) -> dict[str, str]:
    subprocess.run([*command, "-q", f"--junitxml={results}"], stdout=subprocess.DEVNULL)
    found = {}
    for case in ElementTree.parse(results).iter("testcase"):
        name = f"{case.get('classname')} {case.get('name', '').partition(' at 0x')[0]} {len(found)}"
        found[name] = next((part.tag for part in case if part.tag in ("failure", "error", "skipped")), "passed")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--no-bare", action="store_true", help="leave out the run without clfreq")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        wrapper = [sys.executable, "-m", "clfreq", "run", "--policy", "energy", "--report", f"{scratch}/r.json", "--"]
        governed = outcomes([*wrapper, *args.command], Path(scratch, "governed.xml"))
        report = json.loads(Path(scratch, "r.json").read_text())
        missed = [kernel for kernel in report["kernels"] if not kernel["analysed"]]
        total = len(report["kernels"])
        print(f"under clfreq: {dict(Counter(governed.values()))}, {report['switches']} switches")
        print(f"analysed: {total - len(missed)} of {total} kernels", flush=True)
        for kernel in missed:
            print(f"  {kernel['name']}: {kernel['error'] or 'no source'}", flush=True)
        bare = governed if args.no_bare else outcomes(args.command, Path(scratch, "bare.xml"))
    different = sorted(name for name in bare.keys() | governed.keys() if bare.get(name) != governed.get(name))
    if not args.no_bare:
        print(f"bare: {dict(Counter(bare.values()))}; {len(different)} outcomes differ", *different, sep="\n  ")
    return bool(different)


if __name__ == "__main__":
    sys.exit(main())
