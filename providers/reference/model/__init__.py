"""What a model is made of, and what one forward pass takes and gives."""
