apiVersion: apps/v1
kind: Deployment
metadata:
  name: mmstitch-encoder
  labels: {app.kubernetes.io/component: encoder}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: encoder}
  template:
    metadata:
      labels: {app.kubernetes.io/component: encoder}
    spec:
      containers:
        - name: service
          image: mmstitch-encoder:0.2.0
          args: [serve, encoder, --port=8003]
          env:
            - name: MMSTITCH_REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: mmstitch, key: redis-password}
            # Or torch starts a thread for each of the node's cores.
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          ports:
            - {name: grpc, containerPort: 8003}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 17Gi}
---
# Headless, so that each gateway sees every pod, and all send an image to the same one.
apiVersion: v1
kind: Service
metadata:
  name: mmstitch-encoder
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: encoder}
  ports:
    - {name: grpc, port: 8003, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: mmstitch-encoder
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: encoder}
