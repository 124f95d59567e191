"""Entry points that fit a model: fit, warm starts, incremental learning and model selection."""
