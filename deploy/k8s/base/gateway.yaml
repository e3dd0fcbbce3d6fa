apiVersion: apps/v1
kind: Deployment
metadata:
  name: mmstitch-gateway
  labels: {app.kubernetes.io/component: gateway}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/component: gateway}
    spec:
      containers:
        - name: service
          image: mmstitch:0.2.0
          args:
            - serve
            - gateway
            - --port=8000
            - --tokenizer=mmstitch-tokenizer:8002
            - --encoder=mmstitch-encoder:8003
          env:
            - name: MMSTITCH_API_KEYS
              valueFrom:
                secretKeyRef: {name: mmstitch, key: api-keys}
            - name: MMSTITCH_ADMIN_KEYS
              valueFrom:
                secretKeyRef: {name: mmstitch, key: admin-keys}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: mmstitch
spec:
  selector: {app.kubernetes.io/component: gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
# For gRPC clients, which then spread their calls over the pods themselves.
apiVersion: v1
kind: Service
metadata:
  name: mmstitch-gateway
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: gateway}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: mmstitch-gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
