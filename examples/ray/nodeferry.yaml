# In this folder, with Ray and nodeferry installed:
#   kubectl apply -f head-rights.yaml
#   nodeferry ray-config -o cluster.yaml
#   ray up cluster.yaml
version: 1
cluster: tuning
provider: {plugin: kubernetes}
node_types:
  head:
    config:
      spec:
        serviceAccountName: ray-head
        containers:
          - &ray
            name: ray
            image: rayproject/ray:2.61.0
            command: [bash, -c, "sleep infinity & wait"]
            resources: {limits: {cpu: 2, memory: 8Gi}}
  worker:
    count: 10
    config:
      spec:
        automountServiceAccountToken: false
        containers: [*ray]
sync:
  results:
    from: "*:/tmp/results"
    to: ./results
    policy: {plugin: live}
