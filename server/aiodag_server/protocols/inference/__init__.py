"""The Open Inference Protocol v2, which KServe and Triton speak. Every graph is a model, of version 1."""
