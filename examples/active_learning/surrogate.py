"""A Gaussian process for pressure as a function of (temperature, density)."""

from itertools import product
from typing import NamedTuple

import numpy as np

from fluid import Array

Point = tuple[float, float]

# Length scales for temperature and density, and amplitudes for pressure, that training chooses from.
SCALES = list(product((2.0, 4.0, 8.0), (0.3, 0.45, 0.7)))
AMPLITUDES = (3.0, 10.0, 30.0)


class Prediction(NamedTuple):
    pressure: float
    uncertainty: float


class Weights(NamedTuple):
    points: Array
    scales: Point
    amplitude: float
    whiten: Array  # the inverse Cholesky factor of the training covariance
    whitened: Array  # the training pressures, multiplied by it


def kernel(a: Array, b: Array, scales: Point, amplitude: float) -> Array:
    covariance: Array = amplitude**2 * np.exp(-0.5 * (((a[:, None] - b) / scales) ** 2).sum(axis=2))
    return covariance


def train(points: list[Point], pressures: list[float], errors: list[float]) -> Weights:
    """Fit with each choice of scales and amplitude, and keep the one that makes the data most likely."""
    x = np.array(points)

    def fit(scales: Point, amplitude: float) -> Weights:
        covariance = kernel(x, x, scales, amplitude) + np.diag(np.square(errors))
        whiten = np.linalg.inv(np.linalg.cholesky(covariance))
        return Weights(x, scales, amplitude, whiten, whiten @ pressures)

    def log_likelihood(w: Weights) -> float:
        return float(np.log(np.diag(w.whiten)).sum() - w.whitened @ w.whitened / 2)

    return max((fit(*choice) for choice in product(SCALES, AMPLITUDES)), key=log_likelihood)


class Surrogate:
    """The model of the service: each replica builds one, and calls it with batches of inputs."""

    def load(self, weights: Weights) -> None:
        self.weights = weights

    def __call__(self, points: list[Point]) -> list[Prediction]:
        w = self.weights
        overlap = kernel(np.array(points), w.points, w.scales, w.amplitude) @ w.whiten.T
        variances = np.maximum(w.amplitude**2 - (overlap**2).sum(axis=1), 0)
        return [
            Prediction(float(mean), float(variance**0.5))
            for mean, variance in zip(overlap @ w.whitened, variances, strict=True)
        ]
