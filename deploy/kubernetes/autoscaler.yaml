# Needs an adapter, such as prometheus-adapter, that serves these two gauges as pod metrics.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: slabserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: slabserve}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: slabserve_requests_waiting}
        target: {type: AverageValue, averageValue: "8"}
    # The queue empties as soon as there are enough pods, so alone it would shed pods that are busy.
    # This is three quarters of --parallel.
    - type: Pods
      pods:
        metric: {name: slabserve_requests_running}
        target: {type: AverageValue, averageValue: "96"}
  # A pod takes minutes to load, and its prefix cache goes with it.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 30
      policies: [{type: Pods, value: 2, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
