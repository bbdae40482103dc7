# The server's tenants file. Each tenant has a namespace, and acts as a user of its own: see tenant.yaml.
version: 1
defaults:
  kubernetes:
    namespace: "nodeferry-{tenant}"
    impersonate: {user: "nodeferry:{tenant}"}
  grants:
    kubernetes:
      - {resources: [pods], verbs: [get, list, create, patch, delete], namespaces: ["nodeferry-{tenant}"]}
    connect: {pods: ["nodeferry-{tenant}"]}
  quotas: {nodes: 20, disk: 10GiB}
tenants:
  red: {}
  blue: {}
