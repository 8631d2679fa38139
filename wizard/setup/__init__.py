"""The wizard: its questions, their order, and the answers so far."""
