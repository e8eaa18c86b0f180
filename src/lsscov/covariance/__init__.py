"""Covariances, noise models, corrections, likelihoods and estimators."""
