"""The commands on a registered model."""
