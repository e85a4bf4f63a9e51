"""Removing rows, versions and source names from a registered model."""
