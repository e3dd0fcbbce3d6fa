apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mmstitch-store
  namespace: mmstitch
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
