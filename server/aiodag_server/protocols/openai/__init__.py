"""In the OpenAI API, a graph is a model if it has an input named `messages`, `prompt` or `texts`."""
