# One tenant's side of Kubernetes. Apply it for each name in tenants.yaml:
#
#   sed s/TENANT/red/g tenant.yaml | kubectl apply -f -

# The right to make a pod is the right to run code. Pod Security keeps that code off the machine, and a
# pod can read every secret and use every account in its namespace, so keep none here but the tenant's.
apiVersion: v1
kind: Namespace
metadata:
  name: nodeferry-TENANT
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
# The tenant is a user and not a service account, which its own pods could take on.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: tenant, namespace: nodeferry-TENANT}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, create, patch, delete]}
  # Add `get` if a proxy before the API server passes only WebSockets.
  - {apiGroups: [""], resources: [pods/exec], verbs: [create]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: tenant, namespace: nodeferry-TENANT}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: tenant}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: "nodeferry:TENANT"}]
---
# The server may act as this one user. Users have no namespace, so it takes a ClusterRole.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "nodeferry:act-as:TENANT"}
rules:
  - {apiGroups: [""], resources: [users], verbs: [impersonate], resourceNames: ["nodeferry:TENANT"]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "nodeferry:act-as:TENANT"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "nodeferry:act-as:TENANT"}
subjects: [{kind: ServiceAccount, name: nodeferry, namespace: nodeferry}]
---
# Its pods hear only from each other, and from the server, which dials them for the direct route.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: tenant, namespace: nodeferry-TENANT}
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: nodeferry}}
