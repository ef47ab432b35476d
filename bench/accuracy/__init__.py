"""Test accuracy of several heads under one small network. Run `python -m bench.accuracy`."""
