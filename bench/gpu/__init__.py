"""What a GPU can show, offline and from a cold cache, in three calls of under ten minutes."""
