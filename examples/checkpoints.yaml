# Pods write logs and checkpoints. The bucket gets them all; the pods and this machine keep the last three.
version: 1
cluster: tuning
provider: {plugin: kubernetes}
node_types:
  worker:
    count: 2
    config:
      spec:
        containers:
          - {name: main, image: "busybox:1", command: [sleep, inf]}
sync:
  results:
    from: "*:/tmp/results"
    to: ./results
    upload: s3://experiments/tuning
    prune: [node, driver]
    policy:
      plugin: checkpoints
      config: {folders: "checkpoint_*", marker: .done, keep: 3}
