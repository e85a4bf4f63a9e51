"""Replaying the user's history, to measure each setting's cost and radii and to select one."""
