apiVersion: v1
kind: Namespace
metadata:
  name: gpuyard
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpuyard-agent, namespace: gpuyard}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpuyard-agent}
rules:
  # To follow its node's config label, and to set the state and the operator's labels.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, watch, patch]
  # To see which pods own a slice, and when the operator's pods have stopped.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpuyard-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuyard-agent}
subjects:
  - {kind: ServiceAccount, name: gpuyard-agent, namespace: gpuyard}
---
# A node's Events live in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpuyard-agent, namespace: default}
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpuyard-agent, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuyard-agent}
subjects:
  - {kind: ServiceAccount, name: gpuyard-agent, namespace: gpuyard}
