# What a Ray head needs to start, set up and remove workers in its own namespace.
apiVersion: v1
kind: ServiceAccount
metadata: {name: ray-head}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: ray-head}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, create, patch, delete]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: ray-head}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ray-head}
subjects: [{kind: ServiceAccount, name: ray-head}]
