"""Reading an input, sealing its finished periods and storing their encoded rows."""
