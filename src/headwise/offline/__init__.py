"""Algorithm 1 through files, for an oracle that Python cannot call."""
