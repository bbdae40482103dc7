# The right result of each case that records a defect of the SDK: the expected output of `like` (by default the
# case's own), with the value at each JSON Pointer replaced. A failure has instead the words that its message must hold.
11-sparse-template:
  set:
    /spec/headGroupSpec/template/spec/containers/0/resources/limits: {cpu: 2, memory: 8G}
    /spec/workerGroupSpecs/0/template/spec/containers/0/resources/requests: {cpu: 1, memory: 2G}
    /spec/workerGroupSpecs/0/rayStartParams/num-gpus: "1"
12-sidecars-merge:
  set:
    /spec/headGroupSpec/rayStartParams/num-gpus: "5"
    /spec/headGroupSpec/template/spec/containers/1: &shipper
      name: log-shipper
      image: registry.example/shipper:3
      resources:
        requests: {cpu: 10m, memory: 16Mi}
        limits: {cpu: 20m, memory: 32Mi}
    /spec/workerGroupSpecs/0/rayStartParams/resources: &scratch '"{\"scratch_disk\": 1}"'
13-sidecars-image-gpu:
  set:
    /spec/headGroupSpec/template/spec/containers/1: *shipper
    /spec/workerGroupSpecs/0/template/spec/containers/1/image: registry.example/exporter:2
    /spec/workerGroupSpecs/0/rayStartParams/resources: *scratch
14-envs-new:
  like: 14-envs-new/expected-env-fixed.yaml
15-envs-existing:
  like: 15-envs-existing/expected-env-fixed.yaml
  set:
    /spec/headGroupSpec/rayStartParams/num-gpus: "5"
    /spec/headGroupSpec/template/spec/containers/1: *shipper
    /spec/workerGroupSpecs/0/template/spec/containers/1: {name: exporter, image: "registry.example/exporter:2", resources: {}}
    /spec/workerGroupSpecs/0/rayStartParams/resources: *scratch
16-empty-name:
  set:
    /spec/components/0/template/metadata/name: appwrapper-11111111-2222-4333-8444-555555555555
    /spec/components/0/template/spec/workerGroupSpecs/0/groupName: small-group-appwrapper-11111111-2222-4333-8444-555555555555
17-head-memory-digits:
  set:
    /spec/headGroupSpec/template/spec/containers/0/resources/limits/memory: 16G
    /spec/headGroupSpec/template/spec/containers/0/resources/requests/memory: 16G
18-error-unknown-queue:
  error: local_queue names nope, but namespace research has no LocalQueue of that name
19-error-unmapped-resource:
  error: worker_extended_resource_requests asks for example.org/fpga, which has no name in Ray
20-error-mapping-clash:
  error: extended_resource_mapping redefines the built-in key nvidia.com/gpu
21-error-gpu-twice:
  error: "GPUs are given twice: by num_gpus, and by nvidia.com/gpu in worker_extended_resource_requests"
22-error-wrong-type:
  error: num_workers is a string, and has to be an integer
23-error-string-count:
  like: 01-defaults/expected.yaml
  set:
    /spec/workerGroupSpecs/0/rayStartParams/resources: '"{\"TPU\": 4}"'
    /spec/workerGroupSpecs/0/template/spec/containers/0/resources:
      limits: {cpu: 1, memory: 2G, google.com/tpu: "4"}
      requests: {cpu: 1, memory: 2G, google.com/tpu: "4"}
24-error-no-limits:
  like: 11-sparse-template/expected.yaml
  set:
    /metadata/labels/kueue.x-k8s.io~1queue-name: from-template
    /metadata/annotations/app.kubernetes.io~1managed-by: from-template
    /spec/headGroupSpec/rayStartParams/num-gpus: "1"
    /spec/headGroupSpec/template/spec/containers/0:
      name: head
      image: registry.example/ray:template
      resources:
        limits: {cpu: 2, memory: 8G, nvidia.com/gpu: 1}
        requests: {cpu: 2, memory: 8G, nvidia.com/gpu: 1}
    /spec/workerGroupSpecs/0/rayStartParams/num-gpus: "1"
    /spec/workerGroupSpecs/0/template/spec/containers/0/image: registry.example/ray:template
    /spec/workerGroupSpecs/0/template/spec/containers/0/resources/requests: {cpu: 1, memory: 2G}
