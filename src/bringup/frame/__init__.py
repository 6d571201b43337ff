"""What every job shares: its options, its workers, the models that it opens and the folder that it writes."""
