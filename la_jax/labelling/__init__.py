"""`label`, the detect command's job: many files in, their results out, and no work lost."""
