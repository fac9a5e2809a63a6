# The pods' own names. Voters must find each other before any of them can be ready.
apiVersion: v1
kind: Service
metadata:
  name: skidway-peers
  labels: {app.kubernetes.io/name: skidway}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: skidway}
  ports:
    - {name: grpc, port: 7400, targetPort: grpc}
    - {name: direct, port: 7500, targetPort: direct}
    - {name: kafka, port: 9092, targetPort: kafka}
---
# The address to give to clients.
apiVersion: v1
kind: Service
metadata:
  name: skidway
  labels: {app.kubernetes.io/name: skidway}
spec:
  selector: {app.kubernetes.io/name: skidway}
  ports:
    - {name: grpc, port: 7400, targetPort: grpc}
    - {name: direct, port: 7500, targetPort: direct}
    - {name: kafka, port: 9092, targetPort: kafka}
    - {name: https, port: 8400, targetPort: https}
