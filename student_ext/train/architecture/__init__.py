"""The network: a backbone, and the head on its features."""
