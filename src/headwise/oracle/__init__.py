"""Access to the oracle: the gateway that every query passes through, and the probe."""
