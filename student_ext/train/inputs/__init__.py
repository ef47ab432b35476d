"""From a split to the batches that a network takes."""
