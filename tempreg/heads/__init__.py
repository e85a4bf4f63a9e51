"""Heads, which are the small models that vote, and the learners that fit them."""
