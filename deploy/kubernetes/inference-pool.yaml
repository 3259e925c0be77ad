# For the Gateway API Inference Extension. The cluster supplies the Gateway and the endpoint picker.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: slabserve
spec:
  selector:
    matchLabels: {app: slabserve}
  targetPorts:
    - number: 8080
  endpointPickerRef:
    name: slabserve-picker
    port: {number: 9002}
    # Any replica can serve any request; the picker only chooses better.
    failureMode: FailOpen
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: slabserve
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    # Only the API: /metrics and /pool need no key, and stay inside the cluster.
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: slabserve}
      # A gateway's own default may cut a long reply.
      timeouts: {request: 600s}
