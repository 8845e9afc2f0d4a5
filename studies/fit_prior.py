"""Makes the prior that ships, from the licensed sweeps in a folder: python -m studies.fit_prior SWEEPS

This is empirical Bayes. First each job's parameters are sampled from their posterior under the textbook. Then
expectation maximisation reweighs those samples to fit the populations and the blurs' probabilities. Only the second
step depends on which sweeps take part, so leaving a machine out is quick.
"""

import json
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from scipy.special import logsumexp, softmax

from autotune.runners.replay import Recording, recordings_of
from autotune.search.evidence import observe
from autotune.search.strategies import situation_of
from autotune.store.sweep_file import read_sweep
from autotune.surrogate import physics, textbook
from autotune.surrogate.belief import Blur, log_likelihoods
from autotune.surrogate.data import Array, Observation
from autotune.surrogate.population import SHIPPED, FittedPrior, Population, features_of
from autotune.surrogate.prior import geometry_of, source_of

T = TypeVar("T")
Sweeps = Mapping[str, Sequence[Recording]]
LICENSED = {
    "Ghazanfar Ali et al., github.com/ghazanfarttu/Optimal-GPU-frequency-using-DNN-based-models (BSD-3-Clause)": [
        "a100-spec-clock"
    ],
    "Kyungmi Lee et al., github.com/yifueve/energaizer-ispass26-artifact (MIT)": ["a100-llm-clock"],
    "You, Chung, Chowdhury et al., github.com/ml-energy/zeus (Apache-2.0)": [
        "a40-training-cap",
        "v100-training-cap",
        "p100-training-cap",
        "a100-pipeline-cap",
        "a100-stage-clock",
    ],
    "INESC-ID, github.com/hpc-ulisboa/gpuPTXModel (BSD-style)": ["titanx-clocks"],
    "Cunha et al., github.com/LuisMPSilva01/Energy-Languages-PowerCap (MIT)": ["cpu-languages-cap"],
    "github.com/nrcrews/tokens-per-watt (MIT)": ["h100-llm-cap", "h100pcie-llm-cap"],
    "github.com/noonghunna/club-3090 (Apache-2.0)": ["rtx3090-llm-cap", "rtx4090-llm-cap"],
}
SAME_CHIP = {"h100pcie": "h100", "rtx3090": "a40"}
BLURS = [Blur(1, smooth, rough) for smooth in (0.007, 0.025, 0.1) for rough in (0.003, 0.012, 0.035)]
RARE_BLUR = 0.04  # each one that is kept slows every choice
UNSEEN_BLUR = Blur(0.25, 0.06, 0.003)
"""Not fitted: a search has far fewer imagined jobs than this fit tries, so none may match a new machine closely."""
MOST_JOBS, MOST_SETTINGS, HOPELESS_LOG_TIME = 18, 10, 0.8
PARTICLES, TEMPERATURES = 200, [*np.geomspace(0.01, 1, 24), *[1] * 8]
TEXTBOOK_SWEEPS = 1.5
"""The textbook counts as much as this many sweeps."""
ROUNDS = 10


def machine_of(sweep: str) -> str:
    """Name the chip of a sweep. All sweeps of one chip are left out together, whoever measured them."""
    card = sweep if sweep.startswith("cpu-") else sweep.partition("-")[0]
    return SAME_CHIP.get(card, card)


def spread(items: Sequence[T], count: int) -> list[T]:
    """Choose at most `count` items, evenly."""
    return [items[i] for i in np.unique(np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int))]


def read_sweeps(folder: Path) -> dict[str, list[Recording]]:
    return {path.stem: recordings_of(read_sweep(path)) for path in sorted(folder.glob("*.csv"))}


@dataclass(frozen=True)
class Job:
    """Samples of one job's parameters, in the textbook's deviations from its means."""

    sweep: str
    part: str
    weight: float
    features: Array
    samples: Array
    log_weights: Array
    """For each blur and sample: its likelihood over the density that it was drawn from."""


def _sampled(sweep: str, recording: Recording, weight: float, rng: np.random.Generator) -> Job:
    """Sample by sequential Monte Carlo: temper the likelihood in, resample, and move by Crank-Nicolson steps."""
    baseline = recording.mean({})
    situation = situation_of(recording.space, baseline)
    (part,) = situation.parts
    seen = [observe(setting, recording.mean(setting), baseline) for setting in recording.space.settings[1:]]
    seen = spread([each for each in seen if each.log_time < HOPELESS_LOG_TIME] or seen[-1:], MOST_SETTINGS)
    table = physics.SettingTable([{}, *(each.setting for each in seen)])
    means, deviations = textbook.expected(situation, part)
    samples = rng.standard_normal((PARTICLES, len(means)))
    geometry = geometry_of(
        physics.curves({part: means + deviations * samples}, situation, table), situation, table.settings
    )

    def by_blur(standard: Array) -> Array:
        source = source_of(physics.curves({part: means + deviations * standard}, situation, table), 0, BLURS)
        return log_likelihoods(source, geometry, seen, Observation({}, 0, 0, baseline.time_error, baseline.power_error))

    likelihood, before = logsumexp(by_blur(samples), axis=0), 0.0
    for temperature in TEMPERATURES:
        shares = np.cumsum(softmax((temperature - before) * likelihood))
        kept = np.searchsorted(shares, (np.arange(PARTICLES) + 0.5) / PARTICLES)
        samples, likelihood, before = samples[kept], likelihood[kept], temperature
        steps = rng.random(samples.shape) ** 3
        moved = np.sqrt(1 - steps**2) * samples + steps * rng.standard_normal(samples.shape)
        after = logsumexp(by_blur(moved), axis=0)
        accepted = np.log(rng.random(PARTICLES)) < temperature * (after - likelihood)
        samples[accepted], likelihood[accepted] = moved[accepted], after[accepted]
    log_weights = by_blur(samples) - likelihood + 0.5 * (samples**2).sum(axis=1)
    return Job(sweep, part, weight, features_of(situation, part), samples, log_weights)


def jobs_of(sweeps: Sweeps) -> list[Job]:
    """Sample the jobs of the licensed sweeps. Each sweep weighs about 1; large families and common chips less."""
    names = [name for each in LICENSED.values() for name in each]
    chips, rng, jobs = Counter(map(machine_of, names)), np.random.default_rng(0), []
    for name in names:
        recordings = spread(sweeps[name], MOST_JOBS)
        families = Counter(each.family for each in recordings)
        weights = np.array([families[each.family] ** -0.5 for each in recordings])
        weights /= weights.sum() * chips[machine_of(name)] ** 0.5
        jobs += [_sampled(name, each, weight, rng) for each, weight in zip(recordings, weights, strict=True)]
    return jobs


def _posterior(job: Job, population: Population, blurs: Array) -> Array:
    """Return the probability of each blur and sample of a job."""
    scatter = job.samples - job.features @ population.slopes
    log_prior = -0.5 * ((scatter @ np.linalg.inv(population.covariance)) * scatter).sum(axis=1)
    return np.asarray(softmax(job.log_weights + log_prior + np.log(blurs)[:, None]))


def _population(jobs: Sequence[Job], shares: Sequence[Array]) -> Population:
    """Fit a ridge regression and the covariance around it, both shrunk towards the textbook."""
    weights, features = np.array([job.weight for job in jobs]), np.array([job.features for job in jobs])
    means = np.array([own @ job.samples for job, own in zip(jobs, shares, strict=True)])
    weighted = features.T * weights
    slopes = np.linalg.solve(weighted @ features + TEXTBOOK_SWEEPS * np.eye(len(weighted)), weighted @ means)
    scatter = np.vstack([job.samples - job.features @ slopes for job in jobs])
    moments = (scatter.T * (weights[:, None] * shares).ravel()) @ scatter
    return Population(slopes, (moments + TEXTBOOK_SWEEPS * np.eye(len(moments))) / (weights.sum() + TEXTBOOK_SWEEPS))


def fit(jobs: Sequence[Job], without: str | None = None) -> FittedPrior:
    """Fit the prior, leaving out every sweep of the chip in the sweep named `without`."""
    jobs = [job for job in jobs if not without or machine_of(job.sweep) != machine_of(without)]
    populations, blurs = {job.part: Population() for job in jobs}, np.ones(len(BLURS))
    for _ in range(ROUNDS):
        posteriors = [(job, _posterior(job, populations[job.part], blurs)) for job in jobs]
        blurs = 0.1 + np.sum([job.weight * each.sum(axis=1) for job, each in posteriors], axis=0)
        for part in populations:
            own = [(job, each.sum(axis=0)) for job, each in posteriors if job.part == part]
            populations[part] = _population([job for job, _ in own], [shares for _, shares in own])
    blurs[blurs < RARE_BLUR * blurs.sum()] = 0
    blurs *= (1 - UNSEEN_BLUR.probability) / blurs.sum()
    kept = [blur._replace(probability=share) for blur, share in zip(BLURS, blurs, strict=True) if share]
    return FittedPrior(populations, [*kept, UNSEEN_BLUR])


def main(folder: Path) -> None:
    document = {"fitted_on_data_by": sorted(LICENSED), **fit(jobs_of(read_sweeps(folder))).as_json()}
    SHIPPED.write_text(json.dumps(document, separators=(",", ":")) + "\n")
    print(f"Wrote {SHIPPED.name}: {SHIPPED.stat().st_size >> 10} KiB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
