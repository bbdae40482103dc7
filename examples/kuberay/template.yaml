# What a site's clusters have in common: a RayCluster, and an object that its pods need.
apiVersion: ray.io/v1
kind: RayCluster
spec:
  headGroupSpec:
    template: &pod
      spec:
        containers:
          - name: ray
            image: rayproject/ray:2.52.0
            envFrom:
              - configMapRef: {name: site}
  workerGroupSpecs:
    - template: *pod
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: site
data:
  RAY_USAGE_STATS_ENABLED: "0"
