"""Labelled sets, and how good a model's answers to them are. Importing this loads no JAX."""

from la_jax.evaluation.dataset import Dataset, Sample, Target
from la_jax.evaluation.readers import read_dataset

__all__ = ["Dataset", "Sample", "Target", "read_dataset"]
