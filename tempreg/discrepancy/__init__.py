"""Filters that detect untrusted sources and periods.

The discrepancy of two samples is the largest gap between a classifier's accuracies on them.
"""
