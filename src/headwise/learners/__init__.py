"""The methods. Each sees the gateway and the probe's findings, never the target."""
