"""The certified vote and the source filter as scikit-learn estimators."""
