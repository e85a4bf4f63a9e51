# For `mlflow run` without `--env-manager local`. Editable, or an edit would run stale code.
python: "3.14"
build_dependencies: [pip]
dependencies: [-e .]
