"""Between text and tokens: the tokenizer, chat templates, grammars, and reading an answer. Imports no torch."""
