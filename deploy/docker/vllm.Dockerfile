# vLLM's own image, with the connector. None of vLLM's packages changes.
#   docker build -f deploy/docker/vllm.Dockerfile -t mmstitch-vllm:0.2.0 .
ARG VLLM_VERSION=v0.32.0
FROM vllm/vllm-openai:$VLLM_VERSION
COPY . /opt/source
RUN python3 -m pip install --no-cache-dir --no-deps /opt/source redis hiredis xxhash
# torch asks for the user's name, and this ID has none.
ENV HOME=/tmp USER=vllm HF_HOME=/models
USER 10001
