apiVersion: apps/v1
kind: Deployment
metadata:
  name: mmstitch-vllm
  labels: {app.kubernetes.io/component: vllm}
spec:
  replicas: 2
  minReadySeconds: 35
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/component: vllm}
  template:
    metadata:
      labels: {app.kubernetes.io/component: vllm}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: vllm
          image: mmstitch-vllm:0.2.0
          command: [vllm, serve]
          args:
            - $(MMSTITCH_MODEL)
            - --revision=$(MMSTITCH_REVISION)
            - --host=0.0.0.0
            - --port=8100
            - --enable-scale-out
            - --enable-mm-embeds
            - --enable-auto-tool-choice
            - --tool-call-parser=$(TOOL_CALL_PARSER)
            - --reasoning-parser=$(REASONING_PARSER)
            - '--limit-mm-per-prompt={"image": 0}'
            - >-
              --ec-transfer-config={"ec_connector": "MmstitchConnector", "ec_role": "ec_consumer",
              "ec_connector_module_path": "mmstitch_vllm.connector"}
          envFrom:
            - configMapRef: {name: mmstitch}
          env:
            - name: MMSTITCH_REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: mmstitch, key: redis-password}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: mmstitch, key: vllm-api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: mmstitch, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8100}
          # Time for the gateways to drop its address, and for its answers to end.
          lifecycle:
            preStop:
              sleep: {seconds: 120}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 48Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
---
# Headless, so that a conversation stays on one pod.
apiVersion: v1
kind: Service
metadata:
  name: mmstitch-vllm
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: vllm}
  ports:
    - {name: http, port: 8100, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: mmstitch-vllm
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: vllm}
