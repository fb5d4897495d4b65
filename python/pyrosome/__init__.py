"""Pyrosome's communication library. `pyrosome.ep` offers DeepEP's operations on any hardware."""
