"""The OpenAI API. A graph is a model if it has an input named `messages`, `prompt` or `texts`."""
