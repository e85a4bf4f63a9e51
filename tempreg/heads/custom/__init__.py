"""Heads that wrap a custom scikit-learn estimator."""
