"""Artifacts, devices, and the backends that are made of others: split, simulated or compiled by shape."""
