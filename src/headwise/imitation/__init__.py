"""Imitation: training fresh weights on a target's answers. It needs torch."""
