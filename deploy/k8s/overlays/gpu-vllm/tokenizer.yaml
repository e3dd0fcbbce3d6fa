apiVersion: apps/v1
kind: Deployment
metadata:
  name: mmstitch-tokenizer
spec:
  template:
    spec:
      containers:
        - name: service
          resources:
            # At start-up, transformers builds the tokenizer in a second process.
            requests: {memory: 1Gi}
