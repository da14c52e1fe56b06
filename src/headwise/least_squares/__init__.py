"""Least squares on a model's parameters, for the learners and the check alike."""
