"""Serving: the HTTP service and its parts. `review` and `probing` need no extra; the rest needs `serve`."""
