"""Ways around a fault, the cheapest first, and the proof that they work."""
