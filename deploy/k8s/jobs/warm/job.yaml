apiVersion: batch/v1
kind: Job
metadata:
  name: mmstitch-warm
  labels: {app.kubernetes.io/name: mmstitch, app.kubernetes.io/component: warm}
spec:
  # Each pod takes one share. These two, and the N of --shard, go together.
  completions: 2
  parallelism: 2
  completionMode: Indexed
  backoffLimitPerIndex: 2
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels: {app.kubernetes.io/name: mmstitch, app.kubernetes.io/component: warm}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: warm
          image: mmstitch:0.2.0
          command: [mmstitch]
          args: [warm, --json, --shard=$(SHARD)/2, $(SOURCE)]
          envFrom:
            - configMapRef: {name: mmstitch-warm}
            # For the source, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
            - secretRef: {name: mmstitch-warm, optional: true}
          env:
            - name: SHARD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: MMSTITCH_API_KEY
              valueFrom:
                secretKeyRef: {name: mmstitch, key: warm-key}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
