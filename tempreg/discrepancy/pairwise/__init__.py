"""Discrepancy estimates for pairs of samples, and the filters that are based on them."""
