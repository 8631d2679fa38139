"""From a chat to the text of its prompt, through the model's template."""
