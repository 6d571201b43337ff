"""`upgrade`: writing the scripts of earlier releases' reproducers anew. Only this knows their old names."""
