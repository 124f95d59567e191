"""Model interpretation (importance, sensitivity, partial dependence) and pruning."""
