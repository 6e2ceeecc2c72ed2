"""Datasets: their readers and writers, and finding their images. No JAX and no metrics."""
