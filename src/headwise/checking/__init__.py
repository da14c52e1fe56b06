"""The check on fresh queries. It imports no learner."""
