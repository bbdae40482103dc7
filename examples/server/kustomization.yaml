# kubectl apply -k examples/server
# docs/server.md has the steps before and after.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nodeferry
resources: [server.yaml]
images:
  # Add `newName`, with the name that you pushed it under.
  - {name: nodeferry, newTag: 0.1.0}
configMapGenerator:
  # Its name stays the same, so that a change reloads the server and does not restart it.
  - name: tenants
    files: [tenants.yaml]
    options: {disableNameSuffixHash: true}
