"""The default source filter, which tests each source against the consensus of the others."""
