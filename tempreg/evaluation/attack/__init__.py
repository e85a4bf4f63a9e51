"""Poisoning a copy of the user's rows, to measure each defence."""
