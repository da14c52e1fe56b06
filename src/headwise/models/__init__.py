"""The functions being learned. Nothing here asks a query."""
