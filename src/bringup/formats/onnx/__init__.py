"""ONNX as a dialect: its noise, its control models and its reproducers."""
