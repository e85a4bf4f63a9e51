"""The stored formats. They read and write local files, and do not depend on MLflow."""
