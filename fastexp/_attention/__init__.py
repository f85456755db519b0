"""Attention on numpy arrays."""
