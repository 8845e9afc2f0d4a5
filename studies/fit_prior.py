"""Makes the prior that ships, from the licensed sweeps in a folder: python -m studies.fit_prior SWEEPS"""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from autotune.runners.replay import Recording, recordings_of
from autotune.store.sweep_file import read_sweep
from autotune.surrogate import parameter_forest, physics
from autotune.surrogate.prior import SHIPPED, Forests

_ZEUS = "You, Chung and Chowdhury, github.com/ml-energy/zeus (Apache-2.0)"
LICENSED = {
    "a100-spec-clock": "Ghazanfar Ali et al., github.com/ghazanfarttu/Optimal-GPU-frequency-using-DNN-based-models "
    "(BSD-3-Clause)",
    "a100-llm-clock": "Kyungmi Lee et al., github.com/yifueve/energaizer-ispass26-artifact (MIT)",
    "a40-training-cap": _ZEUS,
    "v100-training-cap": _ZEUS,
    "p100-training-cap": _ZEUS,
    "titanx-clocks": "INESC-ID, github.com/hpc-ulisboa/gpuPTXModel (BSD-style)",
    "cpu-languages-cap": "Cunha et al., github.com/LuisMPSilva01/Energy-Languages-PowerCap (MIT)",
}


def fit(recordings: Mapping[str, Sequence[Recording]], without: str | None = None) -> Forests:
    experiences = [each.experience for name in LICENSED if name != without for each in recordings[name]]
    return {part: parameter_forest.grow(experiences, part) for part in ("gpu", "cpu")}


def main(folder: Path) -> None:
    forests = fit({name: recordings_of(read_sweep(folder / f"{name}.csv")) for name in LICENSED})
    document = {"fitted_on_data_by": sorted(set(LICENSED.values())), "parameters": list(physics.PARAMETERS)}
    SHIPPED.write_text(json.dumps({**document, "forests": forests}, separators=(",", ":")) + "\n")
    print(f"Wrote {SHIPPED.name}: {SHIPPED.stat().st_size >> 10} KiB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
