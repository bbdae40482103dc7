# The template of a config that names none. The config supplies every size and count.
apiVersion: ray.io/v1
kind: RayCluster
spec:
  headGroupSpec:
    rayStartParams: {dashboard-host: 0.0.0.0}
    template:
      spec:
        containers:
          - name: ray-head
            image: &image rayproject/ray:2.52.0
            ports:
              - {name: gcs, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: client, containerPort: 10001}
  workerGroupSpecs:
    - template:
        spec:
          containers:
            - name: ray-worker
              image: *image
