"""Wrappers of MLflow's client: the connection, runs, versions, artifacts and packaging."""
