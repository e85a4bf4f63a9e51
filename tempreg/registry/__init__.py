"""Models in the MLflow registry: their heads, deployments, encoded rows and event log.

`mlflow` wraps MLflow's client and `records` defines the stored formats. `pyfunc` and `relocation`
also import MLflow, and stay here because their module paths are stored or documented.
"""
