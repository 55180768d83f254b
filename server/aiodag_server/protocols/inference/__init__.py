"""KServe and Triton speak this protocol, the Open Inference Protocol v2. Every graph is a model, of version 1."""
