"""`make faults`: a fleet serves two tenants through kills, hangs, bad files and Redis faults."""
