apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: skidway
  labels: {app.kubernetes.io/name: skidway}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: skidway}
