"""Heads of decision trees, and the learner that fits them."""
