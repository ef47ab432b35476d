"""The figures, tables and pictures that a finished run leaves."""
