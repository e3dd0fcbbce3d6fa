# vLLM's connector fetches a new image's rows from the encoder that made them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mmstitch-connector
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: encoder}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: vllm}
      ports: [{port: 8004}]
