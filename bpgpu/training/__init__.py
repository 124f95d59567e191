"""The epoch loop, with its validation splits, early stopping, history and checkpoints."""
