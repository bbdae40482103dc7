# The settings of a CodeFlare ClusterConfiguration.
#   nodeferry manifest examples/kuberay/cluster.yaml --offline
name: tuning
namespace: research
template: template.yaml
num_workers: 2
head_memory_requests: 4
head_memory_limits: 8
worker_cpu_requests: 0.5
worker_cpu_limits: 2
worker_extended_resource_requests:
  nvidia.com/gpu: 1
worker_tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
envs:
  MODE: train
labels:
  team: vision
