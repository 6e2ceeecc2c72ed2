"""The model over HTTP. `service` takes one kind of request, and each protocol is a file over it."""
