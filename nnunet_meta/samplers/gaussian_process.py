"""The Gaussian process surrogate of the `auto` sampler.

Scores tend to be unimodal, so the kernel adds linear and quadratic trends to a Matérn kernel with a length scale per
coordinate. scikit-learn's regressor has no priors on its hyperparameters, which a few dozen observations need.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize
from scipy.special import ndtri

from nnunet_meta.samplers.encoding import Points

# Medians and sigmas of log-normal priors. The variances are of the noise, the Matérn kernel and each trend.
PRIOR_VARIANCES = (0.005, 0.2, 1.0, 2.0, 0.3, 0.3)
PRIOR_VARIANCE_SIGMA = 1.5
PRIOR_LENGTH_PER_SQRT_DIMENSION = 0.35
PRIOR_LENGTH_SIGMA = 0.7
MAX_FIT_ITERATIONS = 8


def standardize_scores(scores: Points) -> Points:
    """Scale the better half linearly and rank-transform the worse half, so that outliers do not compress the rest."""
    ordered = np.sort(scores)
    ranks = (np.searchsorted(ordered, scores) + np.searchsorted(ordered, scores, "right")) / 2
    targets = ndtri(ranks / len(scores))
    is_upper = (targets >= 0) & np.isfinite(scores)
    if is_upper.any() and (gains := scores[is_upper] - scores[is_upper].min()).any():
        targets[is_upper] = targets[is_upper].min() + gains / np.sqrt(np.mean(gains**2))
    # Rounding makes the targets exactly invariant to the objective's scale.
    return targets.round(6)


def _compute_matern(left: Points, right: Points) -> tuple[Points, Points]:
    """Return the Matérn 5/2 kernel and its derivative with respect to the squared distance."""
    distance = np.sqrt(5 * ((left**2).sum(1)[:, None] + (right**2).sum(1) - 2 * left @ right.T).clip(0))
    slope = (1 + distance) * (decay := np.exp(-distance))
    return slope + distance**2 / 3 * decay, -5 / 6 * slope


def _compute_trends(left: Points, right: Points, is_ordered: NDArray[np.bool_]) -> Points:
    """Return the linear kernel and the isotropic, diagonal and full quadratic kernels. Leading axes broadcast."""
    a, b = (np.sqrt(12 / len(is_ordered)) * (points - 0.5) for points in (left, right))
    linear = np.vecdot(a, b)
    a, b = a[..., is_ordered], b[..., is_ordered]
    diagonal = np.vecdot(a**2, b**2)
    return np.array([1 + linear, np.vecdot(a, a) * np.vecdot(b, b), len(is_ordered) * diagonal, np.vecdot(a, b) ** 2])


@dataclass(frozen=True)
class GaussianProcess:
    inputs: Points
    is_ordered: NDArray[np.bool_]
    length_scales: Points
    variances: Points
    precision: Points
    weights: Points

    @classmethod
    def fit(cls, inputs: Points, is_ordered: NDArray[np.bool_], targets: Points) -> Self:
        """Find the maximum a posteriori length scales and variances."""
        dimensions, kernel_count = inputs.shape[1], len(PRIOR_VARIANCES)
        log_medians = np.log([*PRIOR_VARIANCES, *[PRIOR_LENGTH_PER_SQRT_DIMENSION * np.sqrt(dimensions)] * dimensions])
        sigmas = np.array([PRIOR_VARIANCE_SIGMA] * kernel_count + [PRIOR_LENGTH_SIGMA] * dimensions)
        identity, squared_distances = np.eye(len(inputs)), ((inputs[:, None] - inputs) ** 2).reshape(-1, dimensions)
        trends = _compute_trends(inputs[:, None], inputs, is_ordered)
        kernels = np.array([identity, identity, *trends]).reshape(kernel_count, -1)

        def evaluate_posterior(z_scores: Points) -> tuple[Self, float, Points]:
            """Return the process, its negative log posterior, and the gradient of that."""
            values = np.exp(log_medians + sigmas * z_scores)
            variances, length_scales = values[:kernel_count], values[kernel_count:]
            matern, slope = _compute_matern(inputs / length_scales, inputs / length_scales)
            kernels[1] = matern.ravel()
            factor = cho_factor((variances @ kernels).reshape(identity.shape), check_finite=False)
            precision = cho_solve(factor, identity, check_finite=False)
            weights = precision @ targets
            loss = (targets @ weights + z_scores @ z_scores) / 2 + np.log(factor[0].diagonal()).sum()
            by_entry = (precision - np.outer(weights, weights)).ravel() / 2
            by_length = -2 * variances[1] * (by_entry * slope.ravel()) @ squared_distances / length_scales**2
            gradient = sigmas * np.concatenate([variances * (kernels @ by_entry), by_length]) + z_scores
            return cls(inputs, is_ordered, length_scales, variances, precision, weights), loss, gradient

        optimum = minimize(
            lambda z_scores: evaluate_posterior(z_scores)[1:],
            np.zeros_like(log_medians),
            jac=True,
            bounds=[(-4, 4)] * len(log_medians),
            options={"maxiter": MAX_FIT_ITERATIONS},
        )
        return evaluate_posterior(optimum.x)[0]

    def predict(self, points: Points) -> tuple[Points, Points]:
        """Return the posterior mean and standard deviation."""
        _, matern_variance, *trend_variances = self.variances
        covariance = matern_variance * _compute_matern(points / self.length_scales, self.inputs / self.length_scales)[0]
        covariance += np.tensordot(trend_variances, _compute_trends(points[:, None], self.inputs, self.is_ordered), 1)
        prior = matern_variance + trend_variances @ _compute_trends(points, points, self.is_ordered)
        return covariance @ self.weights, np.sqrt((prior - np.vecdot(covariance @ self.precision, covariance)).clip(0))
