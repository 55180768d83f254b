"""Any other model runs through transformers' own `pipeline`."""
