"""Each way of scoring, in two stages: matching once, then figures for any weights of the samples.

Weights of one give the figures themselves. Resampled weights give a bootstrap.
"""
