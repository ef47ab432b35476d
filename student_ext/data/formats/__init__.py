"""These modules read one file each into cells of text, whatever its columns mean."""
