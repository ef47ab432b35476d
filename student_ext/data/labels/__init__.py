"""These modules turn labels into classes, and check them across splits."""
