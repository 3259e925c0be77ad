apiVersion: apps/v1
kind: Deployment
metadata:
  name: slabserve
spec:
  # The autoscaler owns `replicas`.
  selector:
    matchLabels: {app: slabserve}
  strategy:
    # An update needs one spare card, and never lowers capacity.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 2400
  template:
    metadata:
      labels: {app: slabserve}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      # More than the lame duck and the drain together.
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: slabserve
          image: slabserve
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --device=gpu
            - --parallel=128
            - --log-format=json
            # The names that the gateway's endpoint picker reads.
            - --metrics-compat=vllm
            # Requests keep coming until every proxy has heard that the pod is leaving.
            - --lame-duck-seconds=15
            - --drain-seconds=120
          envFrom:
            # SLABSERVE_API_KEY, and HF_TOKEN for a gated model.
            - secretRef: {name: slabserve}
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 50051}
          # Half an hour to download and load.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          # A busy server stays healthy, so this restarts only one whose engine is dead or stuck.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # With a shared claim in its place, replicas download the model only once.
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
