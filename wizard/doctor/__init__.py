"""`llama doctor`: checks of the machine, and of a running model against its plan."""
