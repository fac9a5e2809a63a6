# In: the brokers, and pods in any namespace that are labelled skidway-client=true. Out: the brokers, and DNS.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: skidway
  labels: {app.kubernetes.io/name: skidway}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: skidway}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: skidway}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {skidway-client: "true"}
      ports:
        - {port: grpc}
        - {port: direct}
        - {port: kafka}
        - {port: https}
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: skidway}
      ports:
        - {port: grpc}
        - {port: direct}
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
