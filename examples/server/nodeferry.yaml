# A tenant's cluster. With NODEFERRY_SERVER and NODEFERRY_TOKEN set, `nodeferry up` sends it to the server.
version: 1
cluster: training
provider: {plugin: kubernetes}
node_types:
  worker:
    count: 2
    config:
      spec:
        terminationGracePeriodSeconds: 1
        automountServiceAccountToken: false
        # Pod Security's `restricted` level refuses a pod that lacks either securityContext.
        securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
        containers:
          - name: main
            image: python:3.12
            command: [sleep, infinity]
            securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
sync:
  results:
    from: "*:/tmp/results"
    to: results/{node}
    policy: {plugin: periodic, config: {every: 1h}}
