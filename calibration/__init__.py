"""Data folders, int8 calibration, the suitability gate and metrics."""
