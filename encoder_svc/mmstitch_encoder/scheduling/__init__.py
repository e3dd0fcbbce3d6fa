"""Who runs when: batches for the tower, and work that callers share."""
