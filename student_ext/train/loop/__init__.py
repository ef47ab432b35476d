"""An epoch of training, and what a run decides between epochs."""
