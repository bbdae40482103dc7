version: 1
cluster: plugin-name
provider:
  plugin: ./plugin.wasm
  config: {}
  # All that the plugin can reach. `nodeferry plugin inspect` shows what it asks for.
  grants:
    connect: {local: true}
node_types:
  worker: {count: 2}
