"""Optimizers and learning-rate schedules: immutable settings, with state stored separately."""
