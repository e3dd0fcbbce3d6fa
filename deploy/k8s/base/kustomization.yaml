# The three services and Redis, with no language model: Tokenize, Prepare and warming work.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mmstitch
labels:
  - pairs: {app.kubernetes.io/name: mmstitch}
    includeSelectors: true
resources:
  - namespace.yaml
  - gateway.yaml
  - tokenizer.yaml
  - encoder.yaml
  - redis.yaml
  - network-policies.yaml

# Every service reads all of these. Changing one rolls the pods.
configMapGenerator:
  - name: mmstitch
    literals:
      - MMSTITCH_MODEL=HuggingFaceTB/SmolVLM-256M-Instruct
      # Name a commit in production: a branch can move between one pod's start and the next.
      - MMSTITCH_REVISION=main
      - MMSTITCH_BACKEND=none
      - MMSTITCH_REDIS_URL=redis://mmstitch-redis:6379
      - MMSTITCH_HOST=0.0.0.0
      - MMSTITCH_MONITOR_PORT=9090
      - MMSTITCH_LOG_FORMAT=json
      - MMSTITCH_SHUTDOWN_DELAY_SECONDS=5
      - MMSTITCH_DRAIN_SECONDS=100
      # docs/deploy.md derives the pods' memory limits from these.
      - MMSTITCH_MAX_EMBEDDING_BYTES=1073741824
      - MMSTITCH_MAX_OPEN_REQUEST_BYTES=536870912
      - MMSTITCH_MAX_DECODED_BYTES=1073741824
      # What a CPU works off in a minute or two.
      - MMSTITCH_MAX_QUEUE_TOKENS=131072
      - HF_HOME=/models

patches:
  - path: every-service.yaml
    target:
      kind: Deployment
      labelSelector: app.kubernetes.io/component in (gateway, tokenizer, encoder)
