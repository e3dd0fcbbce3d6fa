"""Media workers: child processes that read callers' files, so that a bad file ends only a worker.

The kernel enforces each job's limits on CPU time and memory. A service calls `jobs` for images and
`video_jobs` for videos, and `worker` is its handle on one process. That process runs `child`, with
`image_reader` or `video_reader`.
"""
