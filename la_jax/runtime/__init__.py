"""Running the functional core for `Locator`: compiled programs, size buckets and batches."""
