# TLS on the gateway's public ports, and mutual TLS behind it. docs/security.md describes the Secrets.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: gateway.yaml
  - path: behind.yaml
    target:
      kind: Deployment
      labelSelector: app.kubernetes.io/component in (tokenizer, encoder)
  - target: {kind: Service, name: mmstitch}
    patch: '[{"op": "remove", "path": "/spec/ports/1/appProtocol"}]'
