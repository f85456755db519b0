"""Tests of the PyTorch, transformers and Dask integrations."""
