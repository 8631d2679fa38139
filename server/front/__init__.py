"""One address for several models. Each runs in a process of its own, and the front forwards requests to it."""
