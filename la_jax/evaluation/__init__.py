"""Measuring a model's answers on labelled datasets. Importing this loads no JAX."""

from la_jax.data.dataset import Dataset, Sample, Target
from la_jax.data.read import read_dataset
from la_jax.evaluation.comparison import Comparison, compare
from la_jax.evaluation.evaluation import Evaluation
from la_jax.evaluation.run import Run, evaluate, score
from la_jax.runs.processes import Processes

__all__ = [
    "Comparison",
    "Dataset",
    "Evaluation",
    "Processes",
    "Run",
    "Sample",
    "Target",
    "compare",
    "evaluate",
    "read_dataset",
    "score",
]
