# The encoders and vLLM on one GPU a pod. vLLM reads embeddings from Redis.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mmstitch
labels:
  - pairs: {app.kubernetes.io/name: mmstitch}
    includeSelectors: true
resources:
  - ../../base
  - vllm.yaml
  - network-policy.yaml
configMapGenerator:
  - name: mmstitch
    behavior: merge
    literals:
      - MMSTITCH_BACKEND=vllm
      - MMSTITCH_BACKEND_URL=http://mmstitch-vllm:8100
      - MMSTITCH_MAX_QUEUE_TOKENS=2097152
      # The token IDs that vLLM's own routes give.
      - MMSTITCH_TOKENIZER_MODE=transformers
      # vLLM's parsers, which go with MMSTITCH_MODEL. SmolVLM does not reason, so it needs no second.
      - TOOL_CALL_PARSER=hermes
      - REASONING_PARSER=
patches:
  - path: encoder.yaml
  - path: gateway.yaml
  - path: tokenizer.yaml
