version: 1
cluster: plugin-name
provider: {plugin: local}
node_types:
  worker: {count: 1}
sync:
  # `nodeferry watch` runs this job, and swaps the policy in after each `nodeferry plugin build`.
  results:
    from: "*:out"
    to: ./results
    policy:
      plugin: ./plugin.wasm
      config: {delay_seconds: 2}
