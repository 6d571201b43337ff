"""Does this agree with that? Samples, recorded values, noise, and the one function that answers."""
