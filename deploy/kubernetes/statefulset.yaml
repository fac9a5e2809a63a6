apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: skidway
  labels: {app.kubernetes.io/name: skidway}
spec:
  # Pods 0 to 2 are the voters. Further pods join without a vote; drain one before you scale it away.
  replicas: 3
  serviceName: skidway-peers
  # The voters found the cluster together, so none can become ready alone. rollout-policy.yaml makes this safe.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: skidway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: skidway}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app.kubernetes.io/name: skidway}
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: skidway}
      containers:
        - name: broker
          image: skidway
          imagePullPolicy: IfNotPresent
          command: [skidway, serve]
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: PEERS, value: "skidway-peers.$(NAMESPACE).svc"}
            - name: SKIDWAY_NODE_ID
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
            # Kubernetes 1.35 and later copy the node's zone to the pod. Before that it is empty: there is no rack.
            - name: SKIDWAY_RACK
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}}
            - name: SKIDWAY_VOTERS
              value: 0@skidway-0.$(PEERS):7400,1@skidway-1.$(PEERS):7400,2@skidway-2.$(PEERS):7400
            - {name: SKIDWAY_DATA_DIR, value: /var/lib/skidway/data}
            - {name: SKIDWAY_LISTEN, value: "0.0.0.0:7400"}
            - {name: SKIDWAY_ADVERTISE, value: "$(POD).$(PEERS):7400"}
            - {name: SKIDWAY_DIRECT_LISTEN, value: "0.0.0.0:7500"}
            - {name: SKIDWAY_KAFKA_LISTEN, value: "0.0.0.0:9092"}
            - {name: SKIDWAY_HTTP_LISTEN, value: "0.0.0.0:8400"}
            - {name: SKIDWAY_AUTH, value: "true"}
            - {name: SKIDWAY_TLS_CERT, value: /etc/skidway/node.crt}
            - {name: SKIDWAY_TLS_KEY, value: /etc/skidway/node.key}
            - {name: SKIDWAY_TLS_CA, value: /etc/skidway/ca.crt}
            - {name: SKIDWAY_CLUSTER_SECRET_FILE, value: /etc/skidway/cluster.secret}
            - {name: SKIDWAY_ADMIN_SECRET_FILE, value: /etc/skidway/admin.secret}
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: direct, containerPort: 7500}
            - {name: kafka, containerPort: 9092}
            - {name: https, containerPort: 8400}
          # /healthz answers while the logs are recovered, so no recovery is too long. /readyz waits until the
          # broker's replicas are in sync, which is what paces a rolling update.
          startupProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          # No CPU limit: a throttled broker misses heartbeats. Memory beyond the process's own is page cache.
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/skidway}
            - {name: credentials, mountPath: /etc/skidway, readOnly: true}
      volumes:
        - name: credentials
          secret: {secretName: skidway-credentials, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
