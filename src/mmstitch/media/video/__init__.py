"""How bytes become frames: what a person sees in a player, as 8-bit RGB.

`scan` finds a video's length, rate and size, and `decode` gives the frames that a model samples.
Both read packets through `demuxer`, and order them with `timeline`. They need PyAV, and run only
in media workers: a service calls `mmstitch.media.workers.video_jobs`.

`frame_list` is the container for frames that a client has sampled itself. It needs no PyAV.
"""
