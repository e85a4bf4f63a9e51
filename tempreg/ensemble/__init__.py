"""Heads by period, their votes, and the certificates of those votes."""
