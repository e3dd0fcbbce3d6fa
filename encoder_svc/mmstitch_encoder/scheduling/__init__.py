"""Who runs when: batches for the tower, priorities, and work that callers share."""
