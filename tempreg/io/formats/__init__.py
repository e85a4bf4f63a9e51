"""Decoders that turn the bytes of one file format into Arrow columns."""
