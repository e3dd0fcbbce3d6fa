# What the gateway, the tokenizer and the encoder have in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-service
spec:
  # Longer than cluster DNS keeps an answer, so the gateways know a new pod before the next old one goes.
  minReadySeconds: 35
  # Longer than the start-up probe allows.
  progressDeadlineSeconds: 1900
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      automountServiceAccountToken: false
      # They would set variables such as MMSTITCH_REDIS_PORT, which are in our settings' space.
      enableServiceLinks: false
      # The shutdown delay, the drain, and the encoder's last writes.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Or each start would walk every file of the store.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: mmstitch}
          matchLabelKeys: [app.kubernetes.io/component]
      containers:
        - name: service
          command: [mmstitch]
          envFrom:
            - configMapRef: {name: mmstitch}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: mmstitch, key: hf-token, optional: true}
          ports:
            - {name: monitor, containerPort: 9090}
          # The port opens once the model is downloaded and loaded.
          startupProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /readyz, port: monitor}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 10
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
