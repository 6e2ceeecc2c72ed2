"""Labelled datasets, without JAX and without metrics.

`read.read_dataset` gives a `dataset.Dataset`, and `images` finds and loads its images. Each format
has a file in `formats/`, and the formats share `context`, `fields`, `classes` and `text_files`.
"""
