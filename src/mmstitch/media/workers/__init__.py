"""Media workers: child processes that read callers' files, so that a bad file ends only a worker.

The kernel enforces each job's limits on CPU time and memory. `jobs` has what a service calls,
`worker` its handle on one process, and `child` the program that the process runs.
"""
