"""The gate, which scores a deployment and decides whether an alias moves to it."""
