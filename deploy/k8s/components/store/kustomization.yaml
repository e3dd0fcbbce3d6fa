# A durable tier behind Redis, on a volume that all encoders share. It needs a ReadWriteMany
# storage class.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - target:
      kind: Deployment
      labelSelector: app.kubernetes.io/component=encoder
    patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            containers:
              - name: service
                env:
                  - {name: MMSTITCH_STORE_URL, value: /store}
                volumeMounts:
                  - {name: store, mountPath: /store}
            volumes:
              - name: store
                persistentVolumeClaim: {claimName: mmstitch-store}
