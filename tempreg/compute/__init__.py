"""Where work runs: threads, a GPU or a Ray cluster. No result depends on which."""
