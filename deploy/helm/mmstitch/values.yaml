# With only `model` set, everything runs on CPUs and the gateway runs the language model itself,
# which suits a small model. For production, set `encoder.gpus` and `vllm`. See docs/helm.md.

# A Hugging Face model name, or a folder that `volumeMounts` provides. Required.
model: ""
# Name a commit in production: a branch can move between one pod's start and the next.
revision: ""
# What runs the language model: vllm, local or none.
# auto is vllm if `vllm.enabled` or `vllm.url` is set, and else local.
backend: auto

# Settings of docs/settings.md for all three services, by the flag's name without its dashes.
# The chart also sets `max-queue-tokens` to 131072 without GPUs, `tokenizer-mode` to transformers
# with vLLM, and `max-generations` to 8 with the local backend, unless they stand here.
settings:
  # On an IPv6 cluster, "::". Redis and vLLM follow it.
  host: 0.0.0.0
  log-format: json
  shutdown-delay-seconds: 5
  drain-seconds: 100
  # docs/deploy.md derives the pods' memory limits from these.
  max-embedding-bytes: 1073741824
  max-open-request-bytes: 536870912
  max-decoded-bytes: 1073741824

image:
  # Where you pushed mmstitch, mmstitch-encoder and mmstitch-vllm, such as registry.example.com/ml.
  registry: ""
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Each is a key of a Secret that you make, in the release's namespace. One without a name is unused.
secrets:
  # Callers' keys, as NAMESPACE:KEY. With neither these nor admin keys, anyone may call the gateway.
  apiKeys: {name: "", key: api-keys}
  adminKeys: {name: "", key: admin-keys}
  # The key that the warm Job shows the gateway.
  warmKey: {name: "", key: warm-key}
  # Without one, only the network policy guards the chart's Redis.
  redisPassword: {name: "", key: redis-password}
  # In place of `redis.url`, for a URL that holds a password.
  redisUrl: {name: "", key: redis-url}
  vllmApiKey: {name: "", key: vllm-api-key}
  # For a gated model.
  hfToken: {name: "", key: hf-token}

# Names of Secrets in the form that cert-manager writes. docs/security.md describes them.
tls:
  # TLS on the gateway's public ports.
  gatewaySecret: ""
  # Mutual TLS from the gateway to the tokenizers and the encoders.
  internalSecret: ""

# For the three services and vLLM, as Kubernetes takes them.
env: []
volumes: []
volumeMounts: []

# The sections gateway, tokenizer, encoder, vllm, redis and warm each also take:
#   image                a full reference, in place of the one from `image` above
#   resources            laid over the chart's figures, which are those of docs/deploy.md
#   env, envFrom, volumes, volumeMounts, nodeSelector, tolerations, affinity, priorityClassName,
#   runtimeClassName, serviceAccountName, podLabels, podAnnotations      as Kubernetes takes them

gateway:
  replicas: 2
  service:
    type: ClusterIP
    annotations: {}
  # By CPU use, as a share of the request. It takes the place of `replicas`.
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 8, cpuPercent: 60}

tokenizer:
  replicas: 2
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 8, cpuPercent: 60}

encoder:
  replicas: 2
  # For each pod: 0 or 1.
  gpus: 0
  # By the length of the queues. It needs KEDA, and a Prometheus that scrapes the encoders.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    prometheusUrl: http://prometheus-operated.monitoring:9090
    # For each pod: two batches on a GPU.
    queueTokens: 65536

vllm:
  # Run vLLM, with the connector.
  enabled: false
  # Or use your own servers, as URL,URL. A host name stands for all its addresses.
  url: ""
  replicas: 2
  # For each pod. More than one run in tensor parallel.
  gpus: 1
  # The parsers that go with the model. Without the first, vLLM refuses to choose a tool.
  toolCallParser: ""
  reasoningParser: ""
  # Further arguments of `vllm serve`. They come last, so they win.
  args: []

redis:
  # Run one Redis pod, without persistence. Turn it off to use your own, or none.
  enabled: true
  # Your own Redis. docs/cache.md has the forms.
  url: ""
  # Redis's maxmemory. The pod's limit is half as much again.
  memoryGiB: 4

# The durable tier behind Redis: a bucket or a volume.
store:
  # s3://BUCKET/PREFIX. Give the AWS_ variables in `encoder.envFrom`, or use a service account.
  url: ""
  # All encoders share it, so it must be ReadWriteMany. Uninstalling keeps it.
  volume: {enabled: false, existingClaim: "", storageClass: "", size: 1Ti}

# One ReadWriteMany volume for downloads, in place of one for each pod. Uninstalling keeps it.
modelCache:
  volume: {enabled: false, existingClaim: "", storageClass: "", size: 100Gi}

networkPolicy:
  enabled: true
  # Each list holds peers, as under `from` in a NetworkPolicy.
  # Who may call the gateway. Empty means anyone.
  clients: []
  # Your own vLLM's pods, if they have the connector. They may reach Redis and the encoders' rows.
  vllm: []
  # Who may read the metrics.
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  # For the Prometheus Operator. Add the labels that your Prometheus selects by.
  podMonitor: {enabled: false, interval: 15s, labels: {}}
  # The alerts and the dashboard cover all releases, so turn them on in one.
  alerts: {enabled: false, labels: {}}
  # A ConfigMap, for the sidecar of Grafana's chart.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

# A Job that encodes images ahead of requests. It starts once a gateway is ready.
warm:
  enabled: false
  # As `mmstitch warm` takes them. A path needs `warm.volumes` and `warm.volumeMounts`.
  sources: []
  # How many pods share the work.
  shards: 2
  # The part of the cache to fill. It needs an admin's key as `secrets.warmKey`.
  namespace: ""
  # Further arguments of `mmstitch warm`.
  args: []
