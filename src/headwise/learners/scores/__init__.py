"""Reading each head's W from measured scores, for any learner."""
