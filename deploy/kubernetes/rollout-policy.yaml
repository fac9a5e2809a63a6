# A rolling update pays no heed to the disruption budget, and waits only for the pods that it has itself replaced. This
# policy refuses it a running broker while any other is not ready. It tries again as soon as that one is.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: skidway-rollout
  labels: {app.kubernetes.io/name: skidway}
spec:
  paramKind: {apiVersion: apps/v1, kind: StatefulSet}
  matchConstraints:
    objectSelector:
      matchLabels: {app.kubernetes.io/name: skidway}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
  matchConditions:
    # People, and the eviction of a pod from a lost node, are not held up.
    - name: by-the-statefulset-controller
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:statefulset-controller'
    - name: of-this-statefulset
      expression: oldObject.metadata.ownerReferences.exists(owner, owner.uid == params.metadata.uid)
  variables:
    - name: running
      expression: >-
        oldObject.status.phase == 'Running'
        && oldObject.status.?containerStatuses.orValue([]).exists(container, has(container.state.running))
    - name: ready
      expression: oldObject.status.?conditions.orValue([]).exists(each, each.type == 'Ready' && each.status == 'True')
    - name: scaledAway
      expression: int(oldObject.metadata.labels['apps.kubernetes.io/pod-index']) >= params.spec.replicas
    - name: othersReady
      expression: "params.status.?readyReplicas.orValue(0) - (variables.ready ? 1 : 0)"
  validations:
    - expression: "!variables.running || variables.scaledAway || variables.othersReady >= params.spec.replicas - 1"
      message: another broker is not ready, so the rollout waits for it
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: skidway-rollout
  labels: {app.kubernetes.io/name: skidway}
spec:
  policyName: skidway-rollout
  validationActions: [Deny]
  paramRef:
    selector:
      matchLabels: {app.kubernetes.io/name: skidway}
    parameterNotFoundAction: Allow
