"""From a prompt in the cache to an answer, as pure functions that run inside one loop."""
