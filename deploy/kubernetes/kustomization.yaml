apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: skidway
resources:
  - services.yaml
  - statefulset.yaml
  - disruption-budget.yaml
  - rollout-policy.yaml
  - network-policy.yaml
