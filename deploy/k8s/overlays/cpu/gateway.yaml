apiVersion: apps/v1
kind: Deployment
metadata:
  name: mmstitch-gateway
spec:
  template:
    spec:
      containers:
        - name: service
          image: mmstitch-encoder:0.2.0 # the one with torch
          env:
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          resources:
            requests: {cpu: "2", memory: 3Gi}
            limits: {memory: 10Gi}
