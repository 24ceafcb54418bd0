"""Fits the embedded models again: ``python -m clfreq.training.embed SWEEPS PROGRAMS POWER_CURVES``."""

import argparse
from pathlib import Path

from clfreq.core.errors import InputError
from clfreq.gpu.catalog import DATA
from clfreq.model.default import EMBEDDED, DefaultModel
from clfreq.training import default, paper
from clfreq.training.sweeps import folders_in, read_power_curves, read_sweep

SWEPT_THROUGH_NVML = ("a100-sxm4", "gtx-titan-x", "quadro-rtx-8000", "v100-pcie", "v100-sxm2")


def fit_default(sweeps: Path, programs: Path, power_curves: Path) -> DefaultModel:
    chips = [default.fit(read_sweep(sweeps / name)) for name in SWEPT_THROUGH_NVML]
    chips += [default.fit(read_sweep(folder)) for folder in folders_in([programs])]
    chips += [default.fit_supply(read_power_curves(folder)) for folder in folders_in([power_curves])]
    return DefaultModel(tuple(chips))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path)
    parser.add_argument("programs", type=Path)
    parser.add_argument("power_curves", type=Path)
    args = parser.parse_args()
    try:
        fit_default(args.sweeps, args.programs, args.power_curves).save(EMBEDDED)
        for name in SWEPT_THROUGH_NVML:
            sweep = read_sweep(args.sweeps / name)
            if paper.can_fit(sweep):
                paper.fit(sweep).save(DATA / "paper" / f"{name}.npz")
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
