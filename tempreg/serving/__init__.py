"""`tempreg serve`: `app` speaks HTTP, `scheduler` computes, `alias_watcher` loads versions."""
