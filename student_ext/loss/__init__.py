"""The definition of the loss, in ordinary torch operations. Start at eager.py."""
