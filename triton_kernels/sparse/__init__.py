"""The two ends of a sampled step: drawing its classes, and updating their rows."""
