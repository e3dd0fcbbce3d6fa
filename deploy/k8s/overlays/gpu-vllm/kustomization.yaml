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
patches:
  - path: encoder.yaml
  - path: gateway.yaml
