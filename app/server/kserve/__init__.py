"""The Open Inference Protocol, also called KServe v2, with Triton's extensions."""
