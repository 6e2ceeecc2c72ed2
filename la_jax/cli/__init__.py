"""What the commands share. Nothing here imports JAX before a model is loaded."""
