"""The engine for causal language models. One actor schedules, and each batch is one request to the stages' graph."""
