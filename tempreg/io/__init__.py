"""Reading and writing tables. This package knows nothing of periods or models."""
