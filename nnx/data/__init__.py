"""From data as users hold it to checked fields, and on to splits, weights and batches."""
