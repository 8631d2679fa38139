"""OpenAI's chat completions, text completions and model listing."""
