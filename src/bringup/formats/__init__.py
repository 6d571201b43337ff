"""Models in, a graph out: the registry of formats, and all that differs between ONNX and FX graphs."""
