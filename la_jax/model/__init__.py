"""The Flax modules. They see one picture and one sequence; `jax.vmap` makes batches."""
