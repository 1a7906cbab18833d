"""The criteria that need no further training, and the held-out figures that they are judged by. Lower is better."""

import numpy as np

import eaic_jax as eaic
from eaic_jax.curvature.passes import Passes
from eaic_jax.curvature.spectra import Spectrum
from eaic_jax.likelihood.evaluation import Evaluator

THRESHOLDS = (0.01, 0.1, 1.0, 1.96)


def weight_norm(model, _):
    return sum(float(np.square(array).sum()) for _, array in eaic.parameters(model))


def laplace_evidence(model, data):
    """With loo's Kronecker factors, and for each tensor the Gaussian prior that gives the most evidence."""
    passes = Passes(model, data)
    spectrum, cost = Spectrum(passes), -2 * passes.fit.log_likelihood(passes.fit.loss)
    for curvature, theta in zip(spectrum.curvatures, spectrum.thetas, strict=True):
        s, size = curvature.astype(float) / passes.dispersion, float(np.square(theta).sum()) + 1e-30
        prior = s.size / size
        for _ in range(30):  # MacKay's update.
            prior = (s / (s + prior)).sum() / size + 1e-30
        cost += prior * size + np.log1p(s / prior).sum()
    return float(cost)


CRITERIA = {
    "Training loss": lambda model, data: -eaic.score(model, data).log_likelihood,
    "Weight norm": weight_norm,
    "AIC": lambda model, data: eaic.score(model, data).aic,
    **{f"EAIC, r = {r:g}": lambda model, data, r=r: eaic.score(model, data, r).eaic for r in THRESHOLDS},
    "Lowest pruned EAIC": lambda model, data: eaic.find_threshold(model, data, pick="lowest").pruned_eaic,
    "Laplace evidence": laplace_evidence,
    "Leave-one-out": lambda model, data: eaic.loo(model, data).loss,
}


def held_out(model, data, test):
    """`loss` is compare's test_loss. Regret is in the deviance, since a log-density has no natural zero."""
    training, fit = Evaluator(model, data).fit(), Evaluator(model, test, measured=True).fit()
    dispersion, mean, estimate = training.dispersion(training.loss), fit.measure / fit.amount, eaic.loo(model, data)
    gap = dispersion * (estimate.training_pointwise.sum() - estimate.log_likelihood)
    return {
        "loss": -float(fit.log_likelihood(fit.loss, dispersion)) / fit.n,
        "error": 1 - mean if model.family.metric == "accuracy" else mean,
        "deviance": 2 * fit.loss / fit.n,
        "estimated_deviance": 2 * (training.loss + gap) / training.n,
        "leverage": estimate.leverage,
        "reliable": estimate.reliable,
    }
