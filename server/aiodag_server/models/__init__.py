"""Ready-made pipelines for Hugging Face models."""
