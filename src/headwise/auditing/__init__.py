"""What rounding, noise and limits do to recovery, and what they cost in normal use."""
