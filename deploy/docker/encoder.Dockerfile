# The encoder, and a gateway with the local backend.
#   docker build -f deploy/docker/encoder.Dockerfile -t mmstitch-encoder:0.2.0 .
# PyPI's torch brings the CUDA libraries, so the host needs only NVIDIA's container toolkit and a
# driver for CUDA 13: version 580 or later. For a small image without them, add:
#   --build-arg PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu
# For video, add --build-arg EXTRA=video. docs/video.md says which licences that brings.
FROM python:3.12-slim AS build
ARG EXTRA
ARG PIP_EXTRA_INDEX_URL
COPY . /opt/source
RUN python -m venv /opt/venv \
 && /opt/venv/bin/pip install --no-cache-dir -c /opt/source/requirements-dev.txt \
    "/opt/source[encoder,local,mistral,s3${EXTRA:+,$EXTRA}]"

FROM python:3.12-slim
RUN useradd --uid 10001 --no-create-home mmstitch && install -d -o 10001 /models
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp HF_HOME=/models MMSTITCH_HOST=0.0.0.0
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver's libraries here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Or glibc keeps the memory of freed images in a heap for each thread.
ENV MALLOC_ARENA_MAX=2
USER 10001
ENTRYPOINT ["mmstitch"]
