"""Writing tables to files, objects, Delta tables and SQL databases."""
