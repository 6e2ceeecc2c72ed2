"""The scorers. Each matches once, then gives metrics for any weights of the samples.

Weights of one give the metrics themselves. Resampled weights give a bootstrap.
"""
