"""From a prompt to tokens: the chat template, the tokenizer and the model's limits."""
