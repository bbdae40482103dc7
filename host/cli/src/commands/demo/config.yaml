version: 1
cluster: demo
provider: {plugin: local}
node_types:
  worker:
    count: 3
    config: {command: [sh, -c, {$file: train.sh}]}
sync:
  results:
    from: "*:out"
    to: ./results/{node}
    prune: [driver]
