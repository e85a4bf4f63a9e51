"""Local files, object stores, lakehouse tables and SQL databases."""
