"""Steps after training: scoring, calibration, baselines and diagnostics."""
