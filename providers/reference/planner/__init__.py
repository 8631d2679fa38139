"""What the engine will need and how fast it will be, worked out without torch and without the weights."""
