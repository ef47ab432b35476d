"""These modules find the samples, labels and splits in a user's folders, tables and arrays."""
