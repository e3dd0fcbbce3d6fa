apiVersion: apps/v1
kind: Deployment
metadata:
  name: mmstitch-encoder
spec:
  # A rollout must not wait for a spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: service
          env:
            - {name: MMSTITCH_DEVICE, value: cuda}
            - {name: MMSTITCH_CONNECTOR_PORT, value: "8004"}
          ports:
            - {name: connector, containerPort: 8004}
          resources:
            # Decoding runs on the CPU, and is what keeps a GPU fed.
            requests: {cpu: "6", memory: 8Gi}
            limits: {memory: 21Gi, nvidia.com/gpu: 1}
