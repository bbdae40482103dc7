# A RayCluster whose results come home. It needs KubeRay's operator.
#   nodeferry up; nodeferry up worker=4; nodeferry watch; nodeferry down
version: 1
cluster: tuning
provider:
  plugin: kuberay
  config:
    name: tuning
    template: {$file: template.yaml}
    num_workers: 1
    head_cpu_requests: 0.25
    head_memory_requests: 1
    worker_cpu_requests: 0.25
    worker_memory_requests: 512Mi
node_types:
  head: {}
  worker: {count: 1}
sync:
  results:
    from: "*:/tmp/results"
    to: ./results/{node}
