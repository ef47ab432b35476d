"""These modules read the benchmark data sets in the layouts that their authors published."""
