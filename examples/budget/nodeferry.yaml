# Runs the policy in this folder. After an edit, `providers/build examples/budget` rebuilds it, and a
# running `nodeferry watch` swaps it in.
version: 1
cluster: budget
provider: {plugin: local}
node_types:
  worker: {count: 1}
sync:
  results:
    from: "*:out"
    to: ./results
    policy:
      plugin: ./components/budget.wasm
      config: {bytes: 1000000, age: 10m}
