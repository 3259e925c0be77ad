apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: slabserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: slabserve}
