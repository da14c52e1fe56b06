"""The way to the oracle: the gateway that every query passes through, and the access above it."""
