# The tokenizer, the gateway and the commands. It has no torch.
#   docker build -f deploy/docker/Dockerfile -t mmstitch:0.2.0 .
# For video, add --build-arg EXTRA=video. docs/video.md says which licences that brings.
FROM python:3.12-slim AS build
ARG EXTRA
COPY . /opt/source
RUN python -m venv /opt/venv \
 && /opt/venv/bin/pip install --no-cache-dir -c /opt/source/requirements-dev.txt \
    "/opt/source[mistral,parquet,s3${EXTRA:+,$EXTRA}]"

FROM python:3.12-slim
RUN useradd --uid 10001 --no-create-home mmstitch && install -d -o 10001 /models
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp HF_HOME=/models MMSTITCH_HOST=0.0.0.0
# Or glibc keeps the memory of freed images in a heap for each thread.
ENV MALLOC_ARENA_MAX=2
USER 10001
ENTRYPOINT ["mmstitch"]
