"""The methods that learn a model from answers. `protocol` says what they have in common."""
