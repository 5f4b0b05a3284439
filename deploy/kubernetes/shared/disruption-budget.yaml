apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: unstall
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: unstall
