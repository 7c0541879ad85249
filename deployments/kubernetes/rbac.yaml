# No account may read a Secret through the API. Whoever may create a Job can still mount one,
# so keep this namespace for Greenroom alone.
apiVersion: v1
kind: Namespace
metadata: {name: greenroom}
---
# Package Jobs and services. They get no token for the API.
apiVersion: v1
kind: ServiceAccount
metadata: {name: greenroom-model, namespace: greenroom}
automountServiceAccountToken: false
# KServe downloads the weights with this. With a workload identity, annotate the account and remove it.
secrets: [{name: greenroom-s3}]
---
# Flow runs and the gateway.
apiVersion: v1
kind: ServiceAccount
metadata: {name: greenroom-flows, namespace: greenroom}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: greenroom-flows, namespace: greenroom}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [serving.kserve.io], resources: [inferenceservices], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events, resourcequotas], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: greenroom-flows, namespace: greenroom}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: greenroom-flows}
subjects: [{kind: ServiceAccount, name: greenroom-flows, namespace: greenroom}]
---
# Optional: to learn the GPUs' type, and whether one is spare. Without it, set target.gpu_type.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: greenroom-nodes}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: greenroom-nodes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: greenroom-nodes}
subjects: [{kind: ServiceAccount, name: greenroom-flows, namespace: greenroom}]
---
# Prefect's worker, which starts a Job for each flow run and reports how its pod fares.
apiVersion: v1
kind: ServiceAccount
metadata: {name: greenroom-worker, namespace: greenroom}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: greenroom-worker, namespace: greenroom}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: greenroom-worker, namespace: greenroom}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: greenroom-worker}
subjects: [{kind: ServiceAccount, name: greenroom-worker, namespace: greenroom}]
