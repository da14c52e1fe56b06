"""Whether a layer leaks its heads, which defences stop that, and what they cost in normal use."""
