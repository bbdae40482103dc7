# Edit code on this machine and have it on every node at once, while their logs come back as they grow.
#
#   nodeferry -f live.yaml up
#   nodeferry -f live.yaml watch
version: 1
cluster: editing
provider: {plugin: local}
node_types:
  worker: {count: 2}
sync:
  code:
    from: ./src
    to: "*:src"
    delete: true
    gitignore: true
    exclude: [__pycache__]
    policy: {plugin: live}
  logs:
    from: "*:out"
    to: ./results/{node}
    policy: {plugin: live}
