"""The active-learning loop: simulate, analyse, retrain, and go where the surrogate is least sure."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

import rhapsody as rh
from fluid import Array, Run, measure
from surrogate import Point, Surrogate, Weights, train

SEED = 1
ROUNDS = 4  # by then the error is near the noise of the held-out simulations
POINTS_PER_ROUND = 3
HELD_OUT = 6
CANDIDATES = 300
FRAMES = 60
# The corners of the (temperature, density) range. It is supercritical, so the fluid stays one phase.
LOW, HIGH = (1.4, 0.1), (3.0, 0.9)

# NIST's Lennard-Jones benchmark: NVT Monte Carlo, 500 atoms, cutoff 3 with tail corrections.
# https://mmlapps.nist.gov/srs/LJ_PURE/mc.htm
NIST_POINT, NIST_ENERGY, NIST_PRESSURE = (0.85, 0.776), -5.5121, 0.0068
NIST_FRAMES = 400
# Six or seven standard deviations of a run this short, so only a real fault fails.
ENERGY_TOLERANCE, PRESSURE_TOLERANCE = 0.02, 0.15


class Sample(NamedTuple):
    point: Point
    energy: float
    pressure: float
    pressure_error: float


def campaign(s: rh.Session, simulate: Callable[[rh.Session, Run, int], Future[Array]]) -> bool:
    """Run the campaign, and say whether the error fell and the physics is right."""
    rng = np.random.default_rng(SEED)
    ranks = min(2, max(node.cores for node in s.allocation.nodes))
    # The surrogate is cheap, so it takes no core away from the simulations.
    model = s.start(rh.Service("surrogate", model=Surrogate, cores=0, max_batch=64))

    def draw(count: int) -> list[Point]:
        return [(t, rho) for t, rho in rng.uniform(LOW, HIGH, (count, 2)).tolist()]

    def sample(point: Point, frames: int = FRAMES) -> Future[Sample]:
        run = Run(*point, frames, seed=int(rng.integers(1, 10**8)))
        trajectory = simulate(s, run, ranks)
        measured = [s.submit(measure, run, trajectory, frame) for frame in range(frames)]
        return s.submit(average, point, measured)

    # Submitting never waits, so all of these run side by side where there is room.
    training = [sample(point) for point in draw(POINTS_PER_ROUND)]
    held_out = [sample(point) for point in draw(HELD_OUT)]
    benchmark = sample(NIST_POINT, NIST_FRAMES)

    errors = []
    for number in range(1, ROUNDS + 1):
        model.broadcast("load", s.submit(retrain, training))
        errors.append(s.submit(held_out_error, held_out).result())
        print(f"round {number}: {len(training):2} simulations, held-out error {errors[-1]:.3f}", flush=True)
        if number < ROUNDS:
            candidates = draw(CANDIDATES)
            scores = [s.submit(uncertainty, point) for point in candidates]
            training += [sample(point) for point in s.submit(pick, candidates, scores).result()]

    learned = errors[-1] < errors[0] / 2
    print(f"error fell by half or more: {'ok' if learned else 'FAILED'}")
    return agrees_with_nist(benchmark.result()) and learned


def average(point: Point, measured: list[tuple[float, float]]) -> Sample:
    energies, pressures = np.array(measured).T
    # Neighbouring frames are correlated, so the error comes from the means of blocks.
    blocks = [block.mean() for block in np.array_split(pressures, 10)]
    error = np.std(blocks, ddof=1) / np.sqrt(len(blocks))
    return Sample(point, float(energies.mean()), float(pressures.mean()), float(error))


def retrain(samples: list[Sample]) -> Weights:
    points, _, pressures, errors = map(list, zip(*samples, strict=True))
    return train(points, pressures, errors)


def held_out_error(samples: list[Sample]) -> float:
    """The root-mean-square error in pressure, at points that the surrogate never trains on."""
    predictions = rh.context().service("surrogate").map([x.point for x in samples])
    misses = [p.pressure - x.pressure for p, x in zip(predictions, samples, strict=True)]
    return float(np.sqrt(np.mean(np.square(misses))))


def uncertainty(point: Point) -> float:
    return float(rh.context().service("surrogate").call(point).uncertainty)


def pick(candidates: list[Point], scores: list[float]) -> list[Point]:
    """The most uncertain candidates, kept apart because neighbours would teach the same thing."""
    scaled = np.array(candidates) / np.subtract(HIGH, LOW)
    remaining = np.array(scores)
    picked = []
    for _ in range(POINTS_PER_ROUND):
        best = int(remaining.argmax())
        picked.append(candidates[best])
        remaining[np.linalg.norm(scaled - scaled[best], axis=1) < 0.4] = -np.inf
    return picked


def agrees_with_nist(sample: Sample) -> bool:
    passed = True
    for name, ours, published, tolerance in [
        ("energy", sample.energy, NIST_ENERGY, ENERGY_TOLERANCE),
        ("pressure", sample.pressure, NIST_PRESSURE, PRESSURE_TOLERANCE),
    ]:
        close = abs(ours - published) <= tolerance
        verdict = "ok" if close else "FAILED"
        print(f"{name} at {sample.point}: {ours:.4f}, NIST {published} ± {tolerance}: {verdict}")
        passed &= close
    return passed
