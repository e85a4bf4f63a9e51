"""Schema inference, conversion of cells to typed values, and labelled rows by period."""
