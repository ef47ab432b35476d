"""A run's model at work: loading, predicting and exporting."""
