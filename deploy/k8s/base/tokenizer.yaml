apiVersion: apps/v1
kind: Deployment
metadata:
  name: mmstitch-tokenizer
  labels: {app.kubernetes.io/component: tokenizer}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: tokenizer}
  template:
    metadata:
      labels: {app.kubernetes.io/component: tokenizer}
    spec:
      containers:
        - name: service
          image: mmstitch:0.2.0
          args: [serve, tokenizer, --port=8002]
          ports:
            - {name: grpc, containerPort: 8002}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 3Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: mmstitch-tokenizer
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: tokenizer}
  ports:
    - {name: grpc, port: 8002, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: mmstitch-tokenizer
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: tokenizer}
