"""A run's directory and its checkpoint."""
