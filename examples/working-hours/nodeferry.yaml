# Runs the policy in this folder. After an edit, `providers/build examples/working-hours` rebuilds it.
version: 1
cluster: working-hours
provider: {plugin: local}
node_types:
  worker: {count: 1}
sync:
  results:
    from: "*:out"
    to: ./results
    policy:
      plugin: ./components/working-hours.wasm
      config: {largest: 100000000, from: 9, until: 18, utc_offset: 1}
