"""What detectors share. Each part has its fit, in NumPy and scikit-learn, beside its score, in `keras.ops`."""
