"""Linear heads, and the solvers that fit them."""
